"""State dicts of an FSDP1 unit have upstream's keys, dtypes and shapes, however the unit stores packed bytes."""

import functools
from contextvars import ContextVar
from typing import Any

import torch

from quantshard.ledger import is_applied
from quantshard.sharding import packed
from quantshard.sharding.scales import Scales, scales_in
from quantshard.sharding.share import as_bytes, as_words

SCALES_MODULE = "_scales"

# Stock FSDP cannot load a state dict that has scales, so accelerate's training state stays without them.
for_resuming = ContextVar("quantshard_for_resuming", default=False)


def install(unit: Any) -> None:
    unit._register_state_dict_hook(_translate)  # After FSDP's own hook, which insists on its keys.
    for module, name, _, _ in unit._packed_slots:
        if not isinstance(module, Scales):
            module._register_load_state_dict_pre_hook(functools.partial(_reinterpret, name), with_module=True)


def _translate(unit: Any, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    prefixes = {module: prefix + packed.key_prefix(path) for path, module in unit.module.named_modules()}
    for module, name, dtype, shape in unit._packed_slots:
        if isinstance(module, Scales):
            continue
        own = prefixes[module]
        words = state_dict.pop(f"{own}{name}{SCALES_MODULE}.words", None)
        value = state_dict.get(own + name)
        if value is None or hasattr(value, "local_shards") or hasattr(value, "placements"):
            state_dict.pop(f"{own}{name}.absmax", None)
            continue
        if not value.untyped_storage().nbytes():  # A freed view from a forward pass, on a rank that gets no weights.
            for key in (own + name, *packed.scale_keys(own)):
                state_dict.pop(key, None)
            continue
        state_dict[own + name] = as_bytes(value)[: shape.numel() * dtype.itemsize].view(dtype).view(shape)
        exporting = is_applied("fsdp_save_scales") and not for_resuming.get()
        if name == "weight" and (exporting or f"{own}weight.absmax" in state_dict):
            scales = scales_in(module.quant_state)
            absmax = scales.decode(words) if scales else module.quant_state.absmax
            state_dict.update(packed.scale_entries(own, module, absmax))


def _reinterpret(name: str, module: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
    """`load_state_dict` would cast the saved words to the unit's dtype."""
    if prefix + name in state_dict:
        state_dict[prefix + name] = as_words(state_dict[prefix + name], getattr(module, name).dtype).view(-1, 1)
