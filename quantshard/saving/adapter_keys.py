"""Matches the tensors of a saved adapter with the model's parameters, for resuming.

For prompt learning, peft saves the prompt encoder's output as `prompt_embeddings`. That is all that inference needs,
but training can go on from it only if the encoder is a plain embedding table. Checkpoints of the other encoders
(p-tuning, a projected prefix, CPT) therefore also hold the encoder's parameters, under the model's names for them.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from quantshard import errors

_SAVED_BY_PEFT = {
    "embedding.weight": "prompt_embeddings",
    "prefix_task_cols": "prefix_task_cols",
    "prefix_task_rows": "prefix_task_rows",
}
"""The key in peft's file of each prompt encoder parameter that can be restored from it."""


def saved_key(name: str, adapter: str) -> str:
    """The key under which peft saves the parameter `name`: without the adapter's name."""
    return re.sub(rf"\.(modules_to_save\.)?{re.escape(adapter)}(?=\.|$)", "", name)


def unsaved_encoder(names: Iterable[str], adapter: str) -> list[str]:
    """The names of the prompt encoder's parameters, or none if peft's file is enough to restore them."""
    prefix = f"prompt_encoder.{adapter}."
    in_encoder = [name for name in names if name.startswith(prefix)]
    return [] if all(name.removeprefix(prefix) in _SAVED_BY_PEFT for name in in_encoder) else in_encoder


def require_encoder(names: Iterable[str], adapter: str, saved: Collection[str]) -> None:
    """Refuse to resume unless the `saved` keys are enough to restore the prompt encoder among the model's `names`."""
    if missing := [name for name in unsaved_encoder(names, adapter) if name not in saved]:
        raise errors.UnsupportedSetupError(
            f"This checkpoint has the prompt encoder's output but not its weights ({missing[-1]} is missing), so "
            "training cannot go on from it. Use it for inference with PeftModel.from_pretrained, or train again from "
            "the start: new checkpoints have the weights."
        )


def prompt_adapter_state(names: Collection[str], adapter: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The `saved` tensors of a prompt learning adapter, keyed by the model's parameter `names`."""
    require_encoder(names, adapter, saved)
    prefix = f"prompt_encoder.{adapter}."
    peft_keys = {name: _SAVED_BY_PEFT.get(name.removeprefix(prefix)) or saved_key(name, adapter) for name in names}
    keys = {name: name if name in saved else peft_keys[name] for name in names}
    return {name: saved[key] for name, key in keys.items() if key in saved}
