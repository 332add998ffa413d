"""FSDP2 shards 4-bit weights of any storage dtype, and moves them as bytes."""

import functools
from typing import Any

import torch
from torch import nn

from quantshard.distributed import materialize
from quantshard.engines.fsdp import common as fsdp
from quantshard.engines.fsdp import fsdp2
from quantshard.engines.sharding import barrier_before_engine
from quantshard.formats import has_packed
from quantshard.nn import quantized_weights
from quantshard.patching import patcher
from quantshard.patching.patch import Hook, Patch, Proceed
from quantshard.patching.requirements import FSDP2_TORCH, installed_versions, satisfied


def _prepare_model(proceed: Proceed, accelerator: Any, model: nn.Module) -> object:
    """accelerate leaves integer weights unsharded, so it gets to see them as one-byte floats."""
    barrier_before_engine(model)
    if not has_packed(model):  # accelerate will have rank 0 alone read and broadcast these.
        materialize(model.parameters(), "hand an unquantized model to FSDP2")
    for parameter in model.parameters():
        fsdp2.disguise_as_float(parameter)
    try:
        with (
            patcher.wrapping(model, "to", functools.partial(_cast_numbers_only, model)),
            patcher.wrapping(model, "state_dict", functools.partial(_only_if_loaded, accelerator, model)),
        ):
            return proceed()
    finally:
        for parameter in model.parameters():  # Those of ignored modules.
            fsdp2.drop_disguise(parameter)


def _only_if_loaded(
    accelerator: Any, model: nn.Module, state_dict: Proceed, *args: object, **kwargs: object
) -> object:
    """accelerate takes a state dict that it may never load, which keeps the old weights alive beside their shards."""
    if has_packed(model):
        is_4bit = any(type(parameter).__name__ == "Params4bit" for parameter in model.parameters())
        is_exempt = is_4bit and satisfied("accelerate>=1.16", installed_versions())
        if is_exempt or not accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
            return {}
    return state_dict(*args, **kwargs)


def _cast_numbers_only(model: nn.Module, to: Proceed, *args: object, **kwargs: object) -> object:
    """For mixed precision, some releases upcast the whole sharded model."""
    weights = {weight.tensor for weight in quantized_weights(model)}
    if not weights or args != (torch.float32,):
        return to(*args, **kwargs)
    return model._apply(lambda value: value.float() if value.is_floating_point() and value not in weights else value)


def _make_unit(proceed: Proceed, self: Any, params: list[nn.Parameter], mesh_info: object, **unit: Any) -> None:
    def lay_out(stand_ins: dict[nn.Parameter, nn.Parameter]) -> list[object]:
        proceed(params=[stand_ins.get(parameter, parameter) for parameter in params])
        return self.fsdp_params

    is_quantized = any(map(quantized_weights, unit["modules"]))
    cuts = None if unit.get("shard_placement_fn") else mesh_info
    fsdp2.adopt(fsdp2.own_slots(params, unit["modules"]), cuts, unit["device"], lay_out)
    if is_quantized and hasattr(mesh_info, "replicate_process_group"):
        trained = [each._sharded_param_data for each in self.fsdp_params if each.sharded_param.requires_grad]
        fsdp.sync_replicas(trained, mesh_info.replicate_process_group, unit["device"])


_USED = (
    "init_dtype_attrs",
    "all_gather_inputs",
    "init_all_gather_outputs",
    "init_unsharded_param",
    "_setattr_on_modules",
)

PATCH = Patch(
    module=__name__,
    symptom="FSDP2 corrupts 4-bit weights in float storage, and does not shard those in uint8",
    links=("bitsandbytes-foundation/bitsandbytes#1945", "huggingface/accelerate#3983"),
    needs=(FSDP2_TORCH,),
    optional=("bitsandbytes",),
    uses=tuple(f"torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.{name}" for name in _USED),
    landed=(
        "accelerate.utils.fsdp_utils:_fsdp2_prepare_4bit_layers",
        "torch.distributed.fsdp:register_fsdp_packed_parameter",
    ),
    hooks=(Hook(fsdp2.UNIT, _make_unit), Hook(fsdp2.PREPARE_MODEL, _prepare_model, "accelerate>=1.6")),
)
