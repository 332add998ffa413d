"""FSDP1 shards 4-bit weights of any storage dtype, beside float parameters of any dtype."""

import functools
from typing import Any

import torch
from torch import nn

from quantshard import core
from quantshard.engines import fsdp, fsdp1, fsdp1_state_dict
from quantshard.errors import UnsupportedSetupError
from quantshard.patch import Hook, Original, Patch

_HANDLE = "torch.distributed.fsdp._flat_param:FlatParamHandle"


def _wrap(original: Original, unit: nn.Module, module: nn.Module, *args: object, **kwargs: object) -> None:
    policy, casts = kwargs.get("auto_wrap_policy"), getattr(kwargs.get("mixed_precision"), "param_dtype", None)
    if callable(policy) and casts and any(map(core.is_packed, module.parameters())):
        kwargs["auto_wrap_policy"] = functools.partial(_or_trainable_leaf, policy)
    if policy:  # Only such a call sees the whole model.
        core.meet_before_engine(module)
        for parameter, uses in fsdp.uses(module).items():
            if uses == 1 and core.is_share(parameter):  # A tied parameter may be needed by a later unit.
                parameter._free_once_flattened = True
    original(unit, module, *args, **kwargs)
    if vars(unit).get("_packed_slots"):
        fsdp1_state_dict.install(unit)


def _or_trainable_leaf(policy: Original, module: nn.Module, recurse: bool, nonwrapped_numel: int) -> bool:
    if recurse:
        return True
    trainable = [parameter.requires_grad for parameter in module.parameters(recurse=False)]
    is_trainable_leaf = bool(trainable) and all(trainable) and isinstance(module, torch.nn.Linear)
    return is_trainable_leaf or policy(module=module, recurse=recurse, nonwrapped_numel=nonwrapped_numel)


def _make_unit(
    original: Original, unit: nn.Module, module: nn.Module, device: object, init: object, sync: bool
) -> object:
    return original(unit, module, device, init, fsdp1.adopt(unit, module, sync))


def _align(
    original: Original, handle: Any, params: list[nn.Parameter], module: nn.Module, aligned_numel: int, *args: object
) -> None:
    """FSDP can pad between a unit's parameters, but by itself does so only with `use_orig_params`."""
    if fsdp1.is_misaligned(params):
        aligned_numel = handle._aligned_numel = core.ALIGNMENT // params[0].element_size()
        handle._init_get_unflat_views_fn(True)
    original(handle, params, module, aligned_numel, *args)


def _flatten(
    original: Original, handle: object, tensors: list[nn.Parameter], *args: object, **kwargs: object
) -> object:
    """Without this, a unit exists twice over while FSDP cuts its shard."""
    flat = original(handle, tensors, *args, **kwargs)
    for tensor in tensors:
        if vars(tensor).pop("_free_once_flattened", False):
            tensor.data = tensor.data.new_empty(()).expand(tensor.shape)
    return flat


def _refuse_upcast(original: Original, handle: Any, *args: object, **kwargs: object) -> object:
    """accelerate upcasts any unit that has a trainable parameter, after FSDP has wrapped it."""
    is_cast = handle._low_prec_param_dtype_specified and handle._fwd_bwd_param_dtype != handle.flat_param.dtype
    if is_cast and any(
        name == "weight" and core.is_packed(layer) for name, layer, _ in handle.flat_param._param_infos
    ):
        raise UnsupportedSetupError(fsdp1.MIXED_UNIT)
    return original(handle, *args, **kwargs)


PATCH = Patch(
    module=__name__,
    symptom="FSDP1 cannot flatten 4-bit weights in uint8, or beside float32 norms",
    links=(
        "huggingface/alignment-handbook#169",
        "bitsandbytes-foundation/bitsandbytes#1709",
        "huggingface/trl#1723",
    ),
    needs=("bitsandbytes", "torch"),
    uses=(
        "torch.distributed.fsdp._init_utils:_sync_module_params_and_buffers",
        f"{_HANDLE}._init_get_unflat_views_fn",
    ),
    landed="accelerate.utils.fsdp_4bit:fsdp1_prepare_units",
    hooks=(
        Hook(fsdp1.UNIT, _make_unit, ("state", "fully_sharded_module", "sync_module_states")),
        Hook(fsdp1.WRAPPER, _wrap, ("module", "auto_wrap_policy")),
        Hook(f"{_HANDLE}._init_flat_param_and_metadata", _align, ("params", "module", "aligned_numel")),
        Hook(f"{_HANDLE}.flatten_tensors_into_flat_param", _flatten, ("tensors",)),
        Hook(f"{_HANDLE}.init_flat_param_attributes", _refuse_upcast),
    ),
)
