"""State dicts of an FSDP1 unit have upstream's keys, dtypes and shapes, however the unit stores packed bytes."""

import functools
from contextvars import ContextVar

from torch import Tensor, nn

from quantshard import core, ledger
from quantshard.engines.fsdp import SCALES_MODULE

# Stock FSDP cannot load a state dict that has scales, so accelerate's training state stays without them.
for_resuming = ContextVar("quantshard_for_resuming", default=False)


def install(unit: nn.Module) -> None:
    translate = functools.partial(_translate, ledger.is_applied("fsdp_save_scales"))
    unit._register_state_dict_hook(translate)  # After FSDP's own hook, which insists on its keys.
    unit._packed_slots = [slot for slot in unit._packed_slots if not isinstance(slot[0], core.ScaleWords)]
    for module, name, _, _ in unit._packed_slots:
        module._register_load_state_dict_pre_hook(functools.partial(_reinterpret, name), with_module=True)


def _translate(
    saves_scales: bool, unit: nn.Module, state_dict: dict[str, Tensor], prefix: str, metadata: object
) -> None:
    prefixes = {module: prefix + core.key_prefix(path) for path, module in unit.module.named_modules()}
    for module, name, dtype, shape in unit._packed_slots:
        key, found = prefixes[module] + name, core.format_of(module) if name == "weight" else None
        layer = found and core.PackedLayer(prefixes[module], module, found)
        words, value = state_dict.pop(f"{key}{SCALES_MODULE}.words", None), state_dict.get(key)
        had_scales = [state_dict.pop(each) for each in (layer.scale_keys if layer else ()) if each in state_dict]
        if value is None or hasattr(value, "local_shards") or hasattr(value, "placements"):
            continue
        if not value.untyped_storage().nbytes():  # A freed view from a forward pass, on a rank that gets no weights.
            del state_dict[key]
            continue
        state_dict[key] = core.as_bytes(value)[: shape.numel() * dtype.itemsize].view(dtype).view(shape)
        if (packing := vars(module).get("packings", {}).get(name)) and not core.keys_as_held.get():
            core.Packed(prefixes[module], module, name, packing).split_entry(state_dict)
        elif layer and (had_scales or (saves_scales and not for_resuming.get())):
            scales = layer.format.scales(module)
            whole = scales and scales.decode(words if scales.in_engine else scales.tensor)
            state_dict.update(layer.scale_entries(whole))


def _reinterpret(name: str, module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *args: object) -> None:
    """`load_state_dict` would cast the saved words to the unit's dtype."""
    if prefix + name in state_dict:
        state_dict[prefix + name] = core.as_words(state_dict[prefix + name], getattr(module, name).dtype).view(-1, 1)
