"""What every way of saving a sharded model needs: all ranks take part, some write, and all hear of a failure."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist

from quantshard import errors
from quantshard.distributed import Rendezvous, barrier, current_rendezvous, is_shard, is_single_process
from quantshard.engines import access
from quantshard.engines.sharded_models import load_group_of_model
from quantshard.engines.zero3 import partitions
from quantshard.nn import quantized_weights
from quantshard.patching import scope
from quantshard.patching.patch import Proceed

SAVE = "save a sharded model"
TORCH_STATE_DICT = "torch.distributed.checkpoint.state_dict:_get_model_state_dict"


@contextmanager
def together(load_group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """All ranks (of `team`) enter the block, and leave it when the files are complete. If one raises, all do."""
    rendezvous = Rendezvous(SAVE, load_group)
    rendezvous.exchange(SAVE)
    with scope.setting(current_rendezvous, rendezvous):
        try:
            yield
            rendezvous.exchange("finish the save")
        except Exception as error:
            rendezvous.fail(error)
            raise


def rank_among_holders(model: torch.nn.Module) -> int:
    """This rank's number among those that have the model."""
    return 0 if is_single_process() else dist.get_rank(load_group_of_model(model))


def write_gathered(model: torch.nn.Module, as_called: Mapping[str, object], collect: Proceed, write: Proceed) -> None:
    """All ranks call `collect(keep)`. Of those that name one folder, only the first keeps the result and writes it."""

    def first_of_each(destinations: list[str | None]) -> list[int]:
        return [destinations.index(destination) for destination in set(destinations) - {None}]

    if as_called.get("state_dict", ()) is None and not is_single_process():  # Given None, the other ranks have left.
        raise errors.UnsupportedSetupError(
            "state_dict=None means that rank 0 has the whole state dict, but it got None too. To gather a sharded "
            "model, call save_pretrained on all ranks without that argument."
        )
    directory = os.path.abspath(str(as_called["save_directory"]))
    destination = f"{socket.gethostname()}:{directory}" if as_called.get("is_main_process", True) else None
    with together(load_group_of_model(model)):
        writes = rank_among_holders(model) in barrier(SAVE, destination, first_of_each)
        whole = collect(writes)
        if writes:
            write(whole)


def gather(model: torch.nn.Module, tensors: Mapping[str, torch.Tensor], keep: bool) -> dict[str, torch.Tensor]:
    """These entries of `model`'s state dict, whole and with their scales, in RAM. Without `keep`, only the keys."""
    layers = [layer for layer in quantized_weights(model) if layer.key in tensors]
    beside = {key for layer in layers for key in layer.scale_keys}
    first_keys: dict[object, str] = {}  # Tied weights must stay one tensor.
    for key, tensor in tensors.items():
        if key not in beside:
            first_keys.setdefault(_identity(tensor), key)
    distinct = {key: tensors[key] for key in first_keys.values()}
    whole = {}
    for key, value in zip(distinct, access.read_all(distinct, SAVE), strict=True):
        if keep:
            whole[_identity(tensors[key])] = value.cpu() if isinstance(value, torch.Tensor) else value
    scales = access.read_scale_entries(layers, keep, SAVE)
    return {key: whole.get(_identity(tensor)) for key, tensor in tensors.items()} | scales


def _identity(tensor: torch.Tensor) -> object:
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if is_shard(tensor) else id(tensor)


def leaves_it_to_rank0(model: torch.nn.Module, kwargs: Mapping[str, object]) -> bool:
    """accelerate and torch give rank 0 the whole state dict, and the others None or an empty one."""
    if "state_dict" not in kwargs or kwargs["state_dict"] or not dist.is_initialized() or dist.get_rank() == 0:
        return False
    if rank_among_holders(model) == 0:
        raise errors.UnsupportedSetupError(
            "The state_dict is empty: torch gives it to rank 0, which does not have this model. Call save_pretrained "
            "without it, on all ranks that loaded the model."
        )
    return True


def refuse_empty_tensors(state_dict: Mapping[str, torch.Tensor], model: torch.nn.Module) -> None:
    if not any(partitions.is_partitioned(parameter) for parameter in model.parameters()):
        return
    truly_empty = any(getattr(parameter, "ds_numel", None) == 0 for parameter in model.parameters())
    for key, value in state_dict.items():
        if isinstance(value, torch.Tensor) and value.shape == (0,) and not truly_empty:
            raise errors.UnsupportedSetupError(
                f"{key} is empty in the given state_dict, because ZeRO-3 has partitioned it. Call save_pretrained on "
                "all ranks without a state_dict, or pass accelerator.get_state_dict(model)."
            )


def refuse_missing_scales(state_dict: Mapping[str, torch.Tensor] | None, model: torch.nn.Module) -> None:
    way_out = "Pass state_dict=accelerator.get_state_dict(model)."
    if state_dict is None:
        raise errors.UnsupportedSetupError(f"FSDP has sharded this model's packed weights. {way_out}")
    for weight in quantized_weights(model):
        lacks_scales = weight.scale_keys and not state_dict.keys() & weight.scale_keys
        lacks_parts = not state_dict.keys() >= set(weight.stored_keys)
        if state_dict.keys() & {weight.key, *weight.stored_keys[:1]} and (lacks_scales or lacks_parts):
            raise errors.UnsupportedSetupError(f"state_dict has {weight.key} without its scales. {way_out}")


def refuse_quantized_experts(model: torch.nn.Module) -> None:
    if any(hasattr(module, "expert_states") for module in model.modules()):
        raise errors.UnsupportedSetupError(
            "transformers could not open a checkpoint with experts that were quantized while loading. Save "
            "the adapter, and keep the 16-bit base."
        )
