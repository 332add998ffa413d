"""What `save_pretrained` of a model and of an adapter both need when tensors are sharded."""

import os
import socket
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from quantshard.errors import UnsupportedSetupError
from quantshard.sharding.access import is_partitioned
from quantshard.sharding.rendezvous import is_alone, meet


def elect_writer(directory: Any, is_main_process: bool) -> bool:
    """Meet the other ranks, and say whether this one writes: of those that name one folder, only the first does."""
    destination = f"{socket.gethostname()}:{os.path.abspath(directory)}" if is_main_process else None
    destinations = meet("save a sharded model", destination)
    return is_main_process and (len(destinations) == 1 or destinations.index(destination) == dist.get_rank())


def leaves_it_to_rank0(kwargs: Mapping[str, Any]) -> bool:
    """`state_dict=accelerator.get_state_dict(model)` is the whole model on rank 0, and None on the others."""
    return kwargs.get("state_dict", ()) is None and dist.is_initialized() and dist.get_rank() != 0


def refuse_missing_state_dict(kwargs: Mapping[str, Any]) -> None:
    """Given None, the other ranks have left already, so rank 0 cannot gather."""
    if kwargs.get("state_dict", ()) is None and not is_alone():
        raise UnsupportedSetupError(
            "state_dict=None means that rank 0 has the whole state dict, but it got None too. To gather a sharded "
            "model, call save_pretrained on all ranks without that argument."
        )


def wait_for_writer() -> None:
    if dist.is_initialized():
        dist.barrier()


def refuse_empty_tensors(state_dict: Mapping[str, Any], model: torch.nn.Module) -> None:
    if not any(is_partitioned(parameter) for parameter in model.parameters()):
        return
    truly_empty = any(getattr(parameter, "ds_numel", None) == 0 for parameter in model.parameters())
    for key, value in state_dict.items():
        if isinstance(value, torch.Tensor) and value.shape == (0,) and not truly_empty:
            raise UnsupportedSetupError(
                f"{key} is empty in the given state_dict, because ZeRO-3 has partitioned it. Call save_pretrained on "
                "all ranks without a state_dict, or pass accelerator.get_state_dict(model)."
            )


def refuse_quantized_experts(model: torch.nn.Module) -> None:
    if any(hasattr(module, "expert_states") for module in model.modules()):
        raise UnsupportedSetupError(
            "transformers could not open a checkpoint with quantized experts. Save the adapter, and keep the "
            "16-bit base."
        )
