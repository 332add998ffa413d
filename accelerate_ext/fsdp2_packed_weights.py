"""FSDP2 shards 4-bit weights of any storage dtype, and moves them as bytes."""

import functools
from typing import Any

import torch
from torch.nn import Module, Parameter

from quantshard.core.format import packed_layers
from quantshard.core.parameter import is_share
from quantshard.core.rendezvous import meet_before_engine
from quantshard.engines import fsdp2
from quantshard.ledger import wrapping
from quantshard.patch import Hook, Original, Patch


def _prepare_model(original: Original, accelerator: object, model: Module) -> object:
    """accelerate leaves integer weights unsharded, so it gets to see them as one-byte floats."""
    if any(map(is_share, model.parameters())):
        meet_before_engine()
    for parameter in model.parameters():
        fsdp2.disguise_as_float(parameter)
    try:
        with wrapping(model, "to", functools.partial(_cast_numbers_only, model)):
            return original(accelerator, model)
    finally:
        for parameter in model.parameters():  # Those of ignored modules.
            fsdp2.drop_disguise(parameter)


def _cast_numbers_only(model: Module, to: Original, *args: object, **kwargs: object) -> object:
    """For mixed precision, some releases upcast the whole sharded model."""
    weights = {layer.weight for _, layer, _ in packed_layers(model)}
    if not weights or args != (torch.float32,):
        return to(*args, **kwargs)
    return model._apply(lambda value: value.float() if value.is_floating_point() and value not in weights else value)


def _make_unit(original: Original, unit: Any, params: list[Parameter], modules: list[Module], *args: object) -> None:
    mesh_info, _, device, shard_placement_fn = args[:4]

    def lay_out(stand_ins: dict[Parameter, Parameter]) -> list[object]:
        original(unit, [stand_ins.get(parameter, parameter) for parameter in params], modules, *args)
        return unit.fsdp_params

    fsdp2.adopt(fsdp2.own_slots(params, modules), None if shard_placement_fn else mesh_info, device, lay_out)


_FSDP_PARAM = "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam"

PATCH = Patch(
    id="fsdp2_packed_weights",
    library="accelerate",
    symptom="FSDP2 corrupts 4-bit weights in float storage, and does not shard those in uint8",
    links=("bitsandbytes-foundation/bitsandbytes#1945", "huggingface/accelerate#3983"),
    needs=("bitsandbytes", "torch"),
    uses=tuple(
        f"{_FSDP_PARAM}.{name}"
        for name in ("init_dtype_attrs", "all_gather_inputs", "init_all_gather_outputs", "_setattr_on_modules")
    ),
    landed="accelerate.utils.fsdp_4bit:fsdp2_restore",
    hooks=(
        Hook(fsdp2.UNIT, _make_unit, ("params", "modules", "mesh_info", "device", "shard_placement_fn")),
        Hook(fsdp2.PREPARE_MODEL, _prepare_model, ("accelerator", "model"), "accelerate>=1.6"),
    ),
)
