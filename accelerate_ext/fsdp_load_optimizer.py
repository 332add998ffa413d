"""Loading a sharded FSDP checkpoint restores the optimizer's state.

`torch.distributed.checkpoint` reads only the entries of the template that it is given. Under FSDP1, accelerate takes
that template from the new optimizer, which has no state yet, so Adam's moments and step count are silently dropped.
Before 1.13 it does the same under FSDP2, or fails there if the optimizer has a state.
"""

from pathlib import Path
from typing import Any

import torch

from quantshard.patching import Hook, Patch, Proceed, requirements


def _load_optimizer(
    proceed: Proceed,
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: Any,
    input_dir: str,
    optimizer_index: int,
    use_dcp: bool = True,
) -> object:
    is_fsdp2 = fsdp_plugin.fsdp_version == 2
    is_sharded = use_dcp and fsdp_plugin.state_dict_type.name == "SHARDED_STATE_DICT"
    if not is_sharded or (is_fsdp2 and requirements.is_installed("accelerate>=1.13")):
        return proceed()
    name = f"optimizer_{optimizer_index}"
    folder = Path(input_dir) if Path(input_dir).name == name else Path(input_dir, name)
    accelerator.wait_for_everyone()
    if is_fsdp2:
        _load_fsdp2(model, getattr(optimizer, "optimizer", optimizer), folder)
    else:
        _load_fsdp1(fsdp_plugin, model, optimizer, folder)
    return accelerator.wait_for_everyone()


def _load_fsdp1(plugin: Any, model: Any, optimizer: Any, folder: Path) -> None:
    """Loads the optimizer's state into a template that has every entry in the checkpoint's metadata."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    reader = checkpoint.FileSystemReader(folder)
    metadata, root = reader.read_metadata(), FSDP.fsdp_modules(model)[0]
    template = {key: _placeholder(entry, root) for key, entry in metadata.state_dict_metadata.items()}
    checkpoint.load(template, storage_reader=reader)
    state = unflatten_state_dict(template, metadata.planner_data)["optimizer"]
    with FSDP.state_dict_type(model, plugin.state_dict_type, plugin.state_dict_config, plugin.optim_state_dict_config):
        # An optimizer without state, such as plain SGD, leaves no such key in the checkpoint.
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, {"state": {}, **state}))


def _placeholder(entry: Any, root: Any) -> object:
    """An empty tensor to load one saved entry into, sharded if the saved one was. None for a non-tensor entry."""
    from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor

    if not hasattr(entry, "chunks"):
        return None
    if len(entry.chunks) == 1:
        return torch.empty(entry.size, dtype=entry.properties.dtype)
    full = torch.empty(entry.size, dtype=entry.properties.dtype, device=root.compute_device)
    devices = root._device_handle.device_count()
    return _create_chunk_sharded_tensor(full, root.rank, root.world_size, devices, root.process_group)


def _load_fsdp2(model: Any, optimizer: Any, folder: Path) -> None:
    """Loads the optimizer's state through torch's helpers, which first create the state of a new optimizer."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    template = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    checkpoint.load(template, storage_reader=checkpoint.FileSystemReader(folder))
    set_optimizer_state_dict(model, optimizer, template["optimizer"])


PATCH = Patch(
    module=__name__,
    symptom="Under FSDP1, resuming from a sharded state dict silently drops Adam's state",
    links=("huggingface/accelerate#3971",),
    fixed_in="accelerate<1.7",
    uses=(
        "torch.distributed.checkpoint._nested_dict:unflatten_state_dict",
        "torch.distributed.fsdp._shard_utils:_create_chunk_sharded_tensor",
    ),
    landed=("accelerate.utils.fsdp_utils:_fsdp1_optimizer_template",),
    hooks=(  # Its callers import it by name.
        Hook("accelerate.utils.fsdp_utils:load_fsdp_optimizer", _load_optimizer),
        Hook("accelerate.utils:load_fsdp_optimizer", _load_optimizer),
        Hook("accelerate.accelerator:load_fsdp_optimizer", _load_optimizer),
        Hook("transformers.trainer:load_fsdp_optimizer", _load_optimizer, "transformers"),
    ),
)
