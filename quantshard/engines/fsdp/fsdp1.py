"""FSDP1, which takes over a load's shards by all-gathering one unit at a time.

A unit is one flat tensor of one float dtype. Packed bytes are viewed as that dtype, and are never cast.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import nn

from quantshard import errors
from quantshard.distributed import is_shard, materialize, reinterpret_as
from quantshard.engines.fsdp.common import Slot, holds_bytes, prepare_layer, slots
from quantshard.engines.sharding import load_group_of, scale_tensors
from quantshard.formats import ALIGNMENT, is_packed
from quantshard.patching import after

UNIT = "torch.distributed.fsdp.fully_sharded_data_parallel:_init_param_handle_from_module"
WRAPPER = "torch.distributed.fsdp:FullyShardedDataParallel.__init__"
START_UNIT = "torch.distributed.fsdp._flat_param:FlatParamHandle.init_flat_param_attributes"
SYNC = "torch.distributed.fsdp._init_utils:_sync_module_params_and_buffers"
MIXED_UNIT = (
    "Mixed precision would cast packed weights that share an FSDP unit with trainable parameters. Give those their "
    "own units with peft.utils.other.fsdp_auto_wrap_policy, or use FSDP2."
)

_wrappers: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]" = weakref.WeakKeyDictionary()


def _remember_wrapper(self: nn.Module) -> None:
    """Record a module's FSDP wrapper.

    `wrapper.save_pretrained` runs on the inner model, which needs the wrapper for its state dict.
    """
    _wrappers[self.module] = weakref.ref(self)


REMEMBER_WRAPPER = after(WRAPPER, _remember_wrapper, saves=True)


def wrapper_of(model: nn.Module) -> nn.Module | None:
    """The `FullyShardedDataParallel` directly around this module, if there is one."""
    return _wrappers[model]() if model in _wrappers else None


def is_summoned(wrapper: nn.Module) -> bool:
    """Whether the wrapper is inside `summon_full_params`."""
    return bool(wrapper.training_state.name == "SUMMON_FULL_PARAMS")


def is_cast(handle: Any) -> bool:
    """Whether mixed precision casts this unit. accelerate upcasts units after FSDP has wrapped them."""
    return bool(handle._low_prec_param_dtype_specified and handle._fwd_bwd_param_dtype != handle.flat_param.dtype)


def own_slots(unit: nn.Module, module: nn.Module) -> list[Slot]:
    """The parameters of `module` that FSDP is about to flatten into `unit`."""
    return [slot for slot in slots(module) if slot[2] not in unit._ignored_params]


def adopt(unit: nn.Module, module: nn.Module, sync_module_states: bool) -> bool:
    """Unshard a unit's parameters and give them one dtype. Returns whether FSDP must still broadcast rank 0's."""
    own = own_slots(unit, module)
    parameters = [parameter for _, _, parameter in own]
    for slot in own:
        prepare_layer(*slot)
    gathered, load_group = set(filter(is_shard, parameters)), load_group_of(parameters)
    materialize([*parameters, *scale_tensors(parameters)], None)
    if byte_slots := [slot for slot in own if holds_bytes(slot[0], slot[2])]:
        dtype = _unit_dtype(unit, [parameter for owner, _, parameter in own if not holds_bytes(owner, parameter)])
        unit._packed_slots = [(owner, name, parameter.dtype, parameter.shape) for owner, name, parameter in byte_slots]
        for _, _, parameter in byte_slots:
            parameter.data = reinterpret_as(parameter, dtype).view(-1, 1)
    if gathered and sync_module_states:  # What was just all-gathered is the same everywhere already.
        _sync(module, [each for each in parameters if each not in gathered], gathered.pop().device, load_group)
        return False
    return sync_module_states


def is_misaligned(parameters: list[nn.Parameter]) -> bool:
    """Whether a packed weight would start at an unaligned address, with these parameters laid end to end."""
    offsets = itertools.accumulate((parameter.nbytes for parameter in parameters[:-1]), initial=0)
    return any(offset % ALIGNMENT for offset, each in zip(offsets, parameters, strict=True) if is_packed(each))


def _unit_dtype(unit: nn.Module, floats: list[nn.Parameter]) -> torch.dtype:
    """The dtype for a unit that has packed bytes. Under mixed precision, its frozen `floats` are cast to it."""
    dtype = unit.mixed_precision.param_dtype
    if dtype is None:
        return floats[0].dtype if floats else torch.bfloat16
    for parameter in floats:
        if parameter.requires_grad and parameter.dtype != dtype:
            raise errors.UnsupportedSetupError(MIXED_UNIT)
        parameter.data = parameter.data.to(dtype)  # Frozen, so every forward pass would make this same cast.
    return dtype


def _sync(module: nn.Module, parameters: list[nn.Parameter], device: torch.device, load_group: object) -> None:
    """Broadcast rank 0's `parameters` and buffers, as FSDP's `sync_module_states` does."""
    from torch.distributed.fsdp._init_utils import _sync_module_params_and_buffers

    for tensor in (*parameters, *module.buffers()):
        tensor.data = tensor.data.to(device)
    _sync_module_params_and_buffers(module, parameters, load_group or torch.distributed.group.WORLD)
