"""Gives an FSDP1 unit's state dict upstream's keys, dtypes and shapes, however the unit stores packed bytes."""

import functools
from contextvars import ContextVar

from torch import Tensor, nn

from quantshard.distributed import as_bytes, reinterpret_as
from quantshard.engines.fsdp.common import SCALES_MODULE
from quantshard.formats import ScaleBuffer
from quantshard.nn import PackedLinear, key_prefix, packed_behind, quantized_weights, show_packed
from quantshard.patching import patcher, scope

# Stock FSDP cannot load a state dict that has scales, so accelerate's training state stays without them.
for_resuming = ContextVar("quantshard_for_resuming", default=False)


class _ReadingPacked:
    """A mixin for `FlatParamHandle`. These methods read `layer.weight`, and must get the packed bytes."""

    def _writeback_orig_params(self) -> object:
        with scope.setting(show_packed, True):
            return super()._writeback_orig_params()  # type: ignore[misc]

    def _use_unsharded_grad_views(self) -> None:
        with scope.setting(show_packed, True):
            super()._use_unsharded_grad_views()  # type: ignore[misc]


def install(unit: nn.Module) -> None:
    """Add the hooks for saving and loading to a unit that has packed weights."""
    if any(isinstance(module, PackedLinear) for module, *_ in unit._packed_slots):
        patcher.mix_in(unit._handle, _ReadingPacked)
    to_upstream = functools.partial(_to_upstream, patcher.is_applied("fsdp_save_scales"))
    unit._register_state_dict_hook(to_upstream)  # After FSDP's own hook, which insists on its keys.
    unit._packed_slots = [slot for slot in unit._packed_slots if not isinstance(slot[0], ScaleBuffer)]
    for module, name, _, _ in unit._packed_slots:
        module._register_load_state_dict_pre_hook(functools.partial(_view_as_unit_dtype, name), with_module=True)


def _to_upstream(
    saves_scales: bool, unit: nn.Module, state_dict: dict[str, Tensor], prefix: str, metadata: object
) -> None:
    """A state dict hook that restores each packed weight's own dtype and shape, and adds its scales."""
    prefixes = {module: prefix + key_prefix(path) for path, module in unit.module.named_modules()}
    for module, name, dtype, shape in unit._packed_slots:
        weight = next(each for each in quantized_weights(module, prefixes[module], False) if each.name == name)
        key = weight.key
        words, value = state_dict.pop(f"{key}{SCALES_MODULE}.words", None), state_dict.get(key)
        had_scales = [state_dict.pop(each) for each in weight.scale_keys if each in state_dict]
        if value is None or hasattr(value, "local_shards") or hasattr(value, "placements"):
            continue
        if not value.untyped_storage().nbytes():  # A freed view from a forward pass, on a rank that gets no weights.
            del state_dict[key]
            continue
        state_dict[key] = as_bytes(value)[: shape.numel() * dtype.itemsize].view(dtype).view(shape)
        if weight.packing and not show_packed.get():
            weight.split_entry(state_dict)
        elif weight.scale_keys and (had_scales or (saves_scales and not for_resuming.get())):
            scales = weight.format.scales(module)
            full = scales and scales.decode(words if scales.in_engine else scales.tensor)
            state_dict.update(weight.scale_entries(full))


def _view_as_unit_dtype(
    name: str, module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *args: object
) -> None:
    """Before a load, view a saved weight's bytes as the unit's dtype. `load_state_dict` would cast them."""
    if prefix + name in state_dict:
        dtype = packed_behind(getattr(module, name)).dtype
        state_dict[prefix + name] = reinterpret_as(state_dict[prefix + name], dtype).view(-1, 1)
