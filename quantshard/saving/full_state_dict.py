"""Gathers a sharded model's full state dict on the ranks that write it, and checks one that the caller gives."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist

from quantshard.distributed import Rendezvous, barrier, current_rendezvous, is_shard, is_single_process
from quantshard.engines import access
from quantshard.engines.sharding import load_group_of_model
from quantshard.engines.zero3 import partitions
from quantshard.errors import UnsupportedSetupError
from quantshard.nn import quantized_weights
from quantshard.patching import Proceed, scope

SAVE = "save a sharded model"
"""What the ranks are waiting to do, for messages about a late or failed rank."""
TORCH_STATE_DICT = "torch.distributed.checkpoint.state_dict:_get_model_state_dict"
"""The hook target behind torch's `get_model_state_dict`."""


@contextmanager
def together(group: dist.ProcessGroup | None = None, purpose: str = SAVE) -> Iterator[None]:
    """A block with a barrier at each end, for all ranks or those of `group`. If one rank raises, all do."""
    rendezvous = Rendezvous(purpose, group)
    rendezvous.exchange(purpose)
    with scope.setting(current_rendezvous, rendezvous):
        try:
            yield
            rendezvous.exchange("finish the save" if purpose == SAVE else f"finish, once they {purpose}")
        except Exception as error:
            rendezvous.fail(error)
            raise


def rank_among_holders(model: torch.nn.Module) -> int:
    """This process's rank in the process group that loaded the model."""
    return 0 if is_single_process() else dist.get_rank(load_group_of_model(model))


def write_gathered(model: torch.nn.Module, options: Mapping[str, object], collect: Proceed, write: Proceed) -> None:
    """Gather on all ranks with `collect(keep)`, then call `write(result)` on one rank for each output folder.

    `options` has the arguments of `save_pretrained`. Among ranks with the same host and folder, the first writes.
    """

    def writers(destinations: list[str | None]) -> list[int]:
        return [destinations.index(destination) for destination in set(destinations) - {None}]

    if options.get("state_dict", ()) is None and not is_single_process():  # Given None, the other ranks have left.
        raise UnsupportedSetupError(
            "state_dict=None means that rank 0 has the whole state dict, but it got None too. To gather a sharded "
            "model, call save_pretrained on all ranks without that argument."
        )
    directory = os.path.abspath(str(options["save_directory"]))
    destination = f"{socket.gethostname()}:{directory}" if options.get("is_main_process", True) else None
    with together(load_group_of_model(model)):
        writes = rank_among_holders(model) in barrier(SAVE, destination, writers)
        full = collect(writes)
        if writes:
            write(full)


def gather(model: torch.nn.Module, tensors: Mapping[str, torch.Tensor], keep: bool) -> dict[str, torch.Tensor]:
    """All-gather these entries of `model`'s state dict into RAM, with the scales of quantized weights.

    Every rank must call it. A rank that passes `keep=False` takes part, but gets None for each tensor.
    """
    weights = [weight for weight in quantized_weights(model) if weight.key in tensors]
    scale_keys = {key for weight in weights for key in weight.scale_keys}
    first_keys: dict[object, str] = {}  # Tied weights must stay one tensor.
    for key, tensor in tensors.items():
        if key not in scale_keys:
            first_keys.setdefault(_identity(tensor), key)
    distinct = {key: tensors[key] for key in first_keys.values()}
    full = {
        _identity(tensors[key]): value.cpu() if isinstance(value, torch.Tensor) else value
        for key, value in zip(distinct, access.read_all(distinct, SAVE), strict=True)
        if keep
    }
    scales = access.read_scale_entries(weights, keep, SAVE)
    return {key: full.get(_identity(tensor)) for key, tensor in tensors.items()} | scales


def _identity(tensor: torch.Tensor) -> object:
    """A value that is equal for the entries of a tied weight."""
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if is_shard(tensor) else id(tensor)


def leaves_it_to_rank0(model: torch.nn.Module, kwargs: Mapping[str, object]) -> bool:
    """Whether this rank has nothing to save, because it was passed a `state_dict` that is None or empty.

    That is what accelerate and torch give to all ranks but 0, which gets the full state dict.
    """
    if "state_dict" not in kwargs or kwargs["state_dict"] or not dist.is_initialized() or dist.get_rank() == 0:
        return False
    if rank_among_holders(model) == 0:
        raise UnsupportedSetupError(
            "The state_dict is empty: torch gives it to rank 0, which does not have this model. Call save_pretrained "
            "without it, on all ranks that loaded the model."
        )
    return True


def refuse_empty_tensors(state_dict: Mapping[str, torch.Tensor], model: torch.nn.Module) -> None:
    """Refuse a state dict with the empty placeholders that ZeRO-3 leaves for partitioned parameters."""
    if not any(partitions.is_partitioned(parameter) for parameter in model.parameters()):
        return
    has_empty_parameter = any(getattr(parameter, "ds_numel", None) == 0 for parameter in model.parameters())
    for key, value in state_dict.items():
        if isinstance(value, torch.Tensor) and value.shape == (0,) and not has_empty_parameter:
            raise UnsupportedSetupError(
                f"{key} is empty in the given state_dict, because ZeRO-3 has partitioned it. Call save_pretrained on "
                "all ranks without a state_dict, or pass accelerator.get_state_dict(model)."
            )


def refuse_missing_scales(state_dict: Mapping[str, torch.Tensor] | None, model: torch.nn.Module) -> None:
    """Under FSDP, refuse to save without a state dict, or with one that has a weight but not its scales."""
    advice = "Pass state_dict=accelerator.get_state_dict(model)."
    if state_dict is None:
        raise UnsupportedSetupError(f"FSDP has sharded this model's packed weights. {advice}")
    for weight in quantized_weights(model):
        lacks_scales = weight.scale_keys and not state_dict.keys() & weight.scale_keys
        lacks_parts = not state_dict.keys() >= set(weight.stored_keys)
        if state_dict.keys() & {weight.key, *weight.stored_keys[:1]} and (lacks_scales or lacks_parts):
            raise UnsupportedSetupError(f"state_dict has {weight.key} without its scales. {advice}")


def refuse_quantized_experts(model: torch.nn.Module) -> None:
    """Refuse to save a base whose experts were quantized while loading."""
    if any(hasattr(module, "expert_states") for module in model.modules()):
        raise UnsupportedSetupError(
            "transformers could not open a checkpoint with experts that were quantized while loading. Save "
            "the adapter, and keep the 16-bit base."
        )
