"""FSDP1 shards 4-bit weights of any storage dtype, beside float parameters of any dtype.

A unit is one flat tensor of one float dtype. Packed bytes are viewed as that dtype, and the unit is never cast.
"""

import functools
import itertools
from collections import Counter
from typing import Any

import torch

from accelerate_ext import _fsdp1_state_dict
from accelerate_ext._units import FSDP1_UNIT, Slot, holds_bytes, prepare_layer, slots
from quantshard.errors import UnsupportedSetupError
from quantshard.patch import Hook, Original, Patch
from quantshard.sharding import packed
from quantshard.sharding.deferred import materialize, share_in
from quantshard.sharding.share import as_bytes, as_words

_HANDLE = "torch.distributed.fsdp._flat_param:FlatParamHandle"
_MIXED_UNIT = (
    "Mixed precision would cast 4-bit weights that share an FSDP unit with trainable parameters. Give those their own "
    "units with peft.utils.other.fsdp_auto_wrap_policy, or use FSDP2."
)


def _wrap(original: Original, unit: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    policy, precision = kwargs.get("auto_wrap_policy"), kwargs.get("mixed_precision")
    if (
        callable(policy)
        and getattr(precision, "param_dtype", None)
        and any(map(packed.is_packed, module.parameters()))
    ):
        kwargs["auto_wrap_policy"] = functools.partial(_or_trainable_leaf, policy)
    if policy:  # Only such a call sees the whole model. A tied parameter may be needed by a later unit.
        for parameter, uses in Counter(p for _, p in module.named_parameters(remove_duplicate=False)).items():
            if uses == 1 and share_in(parameter):
                parameter._free_once_flattened = True
    original(unit, module, *args, **kwargs)
    if vars(unit).get("_packed_slots"):
        _fsdp1_state_dict.install(unit)


def _or_trainable_leaf(policy: Original, module: torch.nn.Module, recurse: bool, nonwrapped_numel: int) -> bool:
    if recurse:
        return True
    trainable = [parameter.requires_grad for parameter in module.parameters(recurse=False)]
    is_trainable_leaf = bool(trainable) and all(trainable) and isinstance(module, torch.nn.Linear)
    return is_trainable_leaf or policy(module=module, recurse=recurse, nonwrapped_numel=nonwrapped_numel)


def _make_unit(
    original: Original, unit: Any, module: torch.nn.Module, device_id: Any, init_fn: Any, sync_module_states: bool
) -> Any:
    own = [slot for slot in slots(module) if slot[2] not in unit._ignored_params]
    for slot in own:
        prepare_layer(*slot)
    assembled = {parameter for _, _, parameter in own if share_in(parameter)}
    materialize((parameter for _, _, parameter in own), None)
    if raw := [slot for slot in own if holds_bytes(slot[0], slot[2])]:
        floats = [parameter for owner, _, parameter in own if not holds_bytes(owner, parameter)]
        _view_as(_unit_dtype(unit, floats), raw, unit)
    if assembled and sync_module_states:  # What was just assembled is the same everywhere already.
        _sync(module, [parameter for _, _, parameter in own if parameter not in assembled], next(iter(assembled)))
    return original(unit, module, device_id, init_fn, sync_module_states and not assembled)


def _align(original: Original, handle: Any, params: list[Any], module: Any, aligned_numel: int, *args: Any) -> None:
    """FSDP can pad between a unit's parameters, but by itself does so only with `use_orig_params`."""
    offsets = itertools.accumulate((parameter.nbytes for parameter in params[:-1]), initial=0)
    if any(at % packed.KERNEL_ALIGNMENT for at, p in zip(offsets, params, strict=True) if packed.is_packed(p)):
        aligned_numel = handle._aligned_numel = packed.KERNEL_ALIGNMENT // params[0].element_size()
        handle._init_get_unflat_views_fn(True)
    original(handle, params, module, aligned_numel, *args)


def _flatten(original: Original, handle: Any, tensors: list[Any], *args: Any, **kwargs: Any) -> Any:
    """Without this, a unit exists twice over while FSDP cuts its shard."""
    flat = original(handle, tensors, *args, **kwargs)
    for tensor in tensors:
        if vars(tensor).pop("_free_once_flattened", False):
            tensor.data = tensor.data.new_empty(()).expand(tensor.shape)
    return flat


def _unit_dtype(unit: Any, floats: list[Any]) -> torch.dtype:
    dtype = unit.mixed_precision.param_dtype
    if dtype is None:
        return floats[0].dtype if floats else torch.bfloat16
    for parameter in floats:
        if parameter.requires_grad and parameter.dtype != dtype:
            raise UnsupportedSetupError(_MIXED_UNIT)
        parameter.data = parameter.data.to(dtype)  # Frozen, so every forward pass would make this same cast.
    return dtype


def _view_as(dtype: torch.dtype, raw: list[Slot], unit: Any) -> None:
    unit._packed_slots = [(module, name, parameter.dtype, parameter.shape) for module, name, parameter in raw]
    for module, name, parameter in raw:
        size = parameter.nbytes
        parameter.data = as_words(parameter, dtype).view(-1, 1)
        if name == "weight" and parameter.nbytes != size:
            module.register_forward_pre_hook(functools.partial(_trim_padding, size))


def _trim_padding(size: int, layer: Any, args: Any) -> None:
    from bitsandbytes.nn import Params4bit

    data = as_bytes(layer.weight)[:size].view(-1, 1)
    layer.weight = Params4bit(data, quant_state=layer.quant_state, bnb_quantized=True)


def _refuse_upcast(original: Original, handle: Any, *args: Any, **kwargs: Any) -> Any:
    """accelerate upcasts any unit that has a trainable parameter, after FSDP has wrapped it."""
    is_cast = handle._low_prec_param_dtype_specified and handle._fwd_bwd_param_dtype != handle.flat_param.dtype
    if is_cast and any(name == "weight" and packed.layer_state(m) for name, m, _ in handle.flat_param._param_infos):
        raise UnsupportedSetupError(_MIXED_UNIT)
    return original(handle, *args, **kwargs)


def _sync(module: torch.nn.Module, parameters: list[Any], assembled: torch.Tensor) -> None:
    from torch.distributed.fsdp._init_utils import _sync_module_params_and_buffers

    for tensor in (*parameters, *module.buffers()):
        tensor.data = tensor.data.to(assembled.device)
    _sync_module_params_and_buffers(module, parameters, torch.distributed.group.WORLD)


PATCH = Patch(
    id="fsdp1_packed_weights",
    library="accelerate",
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
        Hook(FSDP1_UNIT, _make_unit, ("state", "fully_sharded_module", "sync_module_states")),
        Hook("torch.distributed.fsdp:FullyShardedDataParallel.__init__", _wrap, ("module", "auto_wrap_policy")),
        Hook(f"{_HANDLE}._init_flat_param_and_metadata", _align, ("params", "module", "aligned_numel")),
        Hook(f"{_HANDLE}.flatten_tensors_into_flat_param", _flatten, ("tensors",)),
        Hook(f"{_HANDLE}.init_flat_param_attributes", _refuse_upcast),
    ),
)
