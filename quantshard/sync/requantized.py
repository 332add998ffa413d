"""For a server with a quantized checkpoint: the changed tensors, as `quantshard merge --format same` writes them.

They are computed from the checkpoint's files and a saved adapter, so no weight travels between the ranks.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantshard import cli
from quantshard.cli.merge import merge
from quantshard.cli.merge.outputs import Output
from quantshard.distributed import as_bytes
from quantshard.errors import CommandError, UnsupportedSetupError
from quantshard.patching import patcher
from quantshard.sync import groups
from quantshard.sync.update import Update


def update(model: Any, adapter: Path, device: torch.device) -> Update:
    """The tensors of the model's checkpoint that the saved `adapter` changes, and those that vLLM fuses with them."""
    from transformers.integrations import deepspeed

    options = cli.parser().parse_args(["merge", "--format", "same", "--", model.name_or_path, str(adapter), "unused"])
    options.revision = getattr(model.config, "_commit_hash", None)
    options.trust_remote_code = type(model.get_base_model()).__module__.startswith("transformers_modules.")
    try:
        # The merge builds a model without values, which ZeRO-3 must not partition: only this rank may be here.
        with patcher.overriding(deepspeed, _hf_deepspeed_config_weak_ref=None):
            merged = merge.prepare(options)
    except CommandError as error:
        raise UnsupportedSetupError(
            f"The policy cannot be sent to vLLM in its checkpoint's format: {error}"
        ) from error
    outputs = {key: output for output in merged.result.outputs for key in output.entries}
    keys = groups.with_groups(merged.changed_keys, outputs)
    return Update(
        {key: outputs[key].entries[key] for key in keys}, _tensors({key: outputs[key] for key in keys}, device)
    )


def _tensors(outputs: Mapping[str, Output], device: torch.device) -> Iterator[tuple[str, Tensor]]:
    computed: dict[str, Tensor] = {}
    for key, output in outputs.items():
        if key not in computed:
            computed |= {name: each for name, each in _compute(output, device).items() if name in outputs}
        yield key, computed.pop(key)


def _compute(output: Output, device: torch.device) -> dict[str, Tensor]:
    data = {key: torch.empty(each.nbytes, dtype=torch.uint8, device=device) for key, each in output.entries.items()}
    for task in output.tasks():
        for key, start, values in task():
            data[key][start : start + values.nbytes] = as_bytes(values)
    return {key: data[key].view(entry.dtype).view(entry.shape) for key, entry in output.entries.items()}
