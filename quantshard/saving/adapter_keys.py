"""Matches the tensors of a saved adapter with the model's parameters, for resuming.

For prompt learning, peft saves the prompt encoder's output as `prompt_embeddings`. That is all that inference needs,
but training can go on from it only if the encoder is a plain embedding table. Checkpoints of the other encoders
(p-tuning, a projected prefix, CPT) therefore also hold the encoder's parameters, under the model's names for them.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from quantshard import errors

T = TypeVar("T")

_SAVED_BY_PEFT = {
    "embedding.weight": "prompt_embeddings",
    "prefix_task_cols": "prefix_task_cols",
    "prefix_task_rows": "prefix_task_rows",
}


def saved_key(name: str, adapter: str) -> str:
    """The key under which peft saves the parameter `name`: without the adapter's name."""
    return re.sub(rf"\.(modules_to_save\.)?{re.escape(adapter)}(?=\.|$)", "", name)


def unsaved_encoder(names: Iterable[str], adapter: str) -> list[str]:
    """The names of the prompt encoder's parameters, or none if peft's file is enough to restore them."""
    prefix = f"prompt_encoder.{adapter}."
    own = [name for name in names if name.startswith(prefix)]
    return [] if all(name.removeprefix(prefix) in _SAVED_BY_PEFT for name in own) else own


def require_encoder(names: Iterable[str], adapter: str, saved: Collection[str]) -> None:
    if missing := [name for name in unsaved_encoder(names, adapter) if name not in saved]:
        raise errors.UnsupportedSetupError(
            f"This checkpoint has the prompt encoder's output but not its weights ({missing[-1]} is missing), so "
            "training cannot go on from it. Use it for inference with PeftModel.from_pretrained, or train again from "
            "the start: new checkpoints have the weights."
        )


def prompt_adapter_state(names: Collection[str], adapter: str, saved: Mapping[str, T]) -> dict[str, T]:
    """What was saved of a prompt learning adapter, under the model's parameter `names`."""
    require_encoder(names, adapter, saved)
    prefix, state = f"prompt_encoder.{adapter}.", {}
    for name in names:
        key = _SAVED_BY_PEFT.get(name.removeprefix(prefix)) or saved_key(name, adapter)
        if name in saved or key in saved:
            state[name] = saved[name if name in saved else key]
    return state
