"""A 4-bit weight's scales join its FSDP unit, and so are sharded, gathered and freed with it."""

from collections.abc import Iterable
from typing import Any

import torch

from accelerate_ext._fsdp1_state_dict import SCALES_MODULE
from accelerate_ext._units import FSDP1_UNIT, FSDP2_UNIT, Slot, slots
from quantshard.patch import Hook, Original, Patch
from quantshard.sharding import packed
from quantshard.sharding.deferred import defer, share_in
from quantshard.sharding.scales import Scales, attach, scales_in
from quantshard.sharding.share import Share, as_bytes, as_words


def _add_scales(weights: Iterable[Slot]) -> list[tuple[torch.nn.Module, str, Scales]]:
    added = []
    for module, name, weight in list(weights):
        state = packed.quant_state(weight)
        if state is None or scales_in(state):
            continue
        if share := share_in(state.absmax):
            scales = attach(state, torch.empty(0))
            own = as_bytes(share.local)
            defer(scales.words, Share(share.group, torch.Size([len(own) * share.group.size]), own))
        else:
            scales = attach(state, as_words(state.absmax, torch.uint8, packed.KERNEL_ALIGNMENT).to(weight.device))
        module.add_module(name + SCALES_MODULE, scales)
        added.append((module, name + SCALES_MODULE, scales))
    return added


def _make_fsdp1_unit(original: Original, unit: Any, module: torch.nn.Module, *args: Any) -> Any:
    _add_scales(slot for slot in slots(module) if slot[2] not in unit._ignored_params)
    return original(unit, module, *args)


def _make_fsdp2_unit(original: Original, unit: Any, params: list[Any], modules: Any, *args: Any) -> None:
    managed = set(params)
    added = _add_scales(slot for module in modules for slot in slots(module) if slot[2] in managed)
    original(unit, [*params, *(scales.words for _, _, scales in added)], modules, *args)
    # FSDP2 keeps its own reference. Out of the module tree, the scales add no parameter and no key.
    for module, name, _ in added:
        delattr(module, name)


PATCH = Patch(
    id="fsdp_shard_scales",
    library="accelerate",
    symptom="Under FSDP, every rank keeps all 4-bit scales",
    needs=("bitsandbytes",),
    requires=("fsdp1_packed_weights", "fsdp2_packed_weights", "fsdp_save_scales"),
    landed="accelerate.utils.fsdp_4bit:PackedWeight.take_absmax",
    hooks=(Hook(FSDP1_UNIT, _make_fsdp1_unit), Hook(FSDP2_UNIT, _make_fsdp2_unit)),
)
