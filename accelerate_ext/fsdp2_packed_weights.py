"""FSDP2 shards 4-bit weights of any storage dtype, and moves them as bytes."""

import functools
from typing import Any

import torch

from quantshard.distributed import materialize
from quantshard.engines.fsdp import common as fsdp, fsdp2
from quantshard.engines.sharding import barrier_before_engine
from quantshard.formats import has_packed
from quantshard.nn import quantized_weights
from quantshard.patching import Hook, Patch, Proceed, patcher, requirements


def _prepare_model(proceed: Proceed, accelerator: Any, model: torch.nn.Module) -> object:
    """Shows integer weights to accelerate as one-byte floats, since it would leave integers unsharded."""
    barrier_before_engine(model)
    if not has_packed(model):  # accelerate will have rank 0 alone read and broadcast these.
        materialize(model.parameters(), "hand an unquantized model to FSDP2")
    for parameter in model.parameters():
        fsdp2.disguise_as_float(parameter)
    try:
        with (
            patcher.wrapping(model, "to", functools.partial(_cast_except_packed, model)),
            patcher.wrapping(model, "state_dict", functools.partial(_state_dict_if_needed, accelerator, model)),
        ):
            return proceed()
    finally:
        for parameter in model.parameters():  # FSDP2 has not restored the dtypes in ignored modules.
            fsdp2.drop_disguise(parameter)


def _state_dict_if_needed(
    accelerator: Any, model: torch.nn.Module, state_dict: Proceed, *args: object, **kwargs: object
) -> object:
    """Gives accelerate an empty state dict if it will not load it. A real one keeps the old weights in memory."""
    if has_packed(model):
        is_4bit = any(type(parameter).__name__ == "Params4bit" for parameter in model.parameters())
        is_exempt = is_4bit and requirements.is_installed("accelerate>=1.16")
        if is_exempt or not accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
            return {}
    return state_dict(*args, **kwargs)


def _cast_except_packed(model: torch.nn.Module, to: Proceed, *args: object, **kwargs: object) -> object:
    """Replaces `model.to(float32)`, which some releases call for mixed precision, and leaves packed weights alone."""
    weights = {weight.tensor for weight in quantized_weights(model)}
    if not weights or args != (torch.float32,):
        return to(*args, **kwargs)
    return model._apply(lambda value: value.float() if value.is_floating_point() and value not in weights else value)


def _make_unit(proceed: Proceed, self: Any, params: list[torch.nn.Parameter], mesh_info: object, **unit: Any) -> None:
    """Builds an FSDP2 unit from the shards that this rank has loaded, and syncs trainable ones across replicas."""

    def lay_out(stand_ins: dict[torch.nn.Parameter, torch.nn.Parameter]) -> list[object]:
        proceed(params=[stand_ins.get(parameter, parameter) for parameter in params])
        return self.fsdp_params

    is_quantized = any(map(quantized_weights, unit["modules"]))
    row_mesh = None if unit.get("shard_placement_fn") else mesh_info  # None if it may not shard by rows.
    fsdp2.adopt(fsdp2.own_slots(params, unit["modules"]), row_mesh, unit["device"], lay_out)
    if is_quantized and hasattr(mesh_info, "replicate_process_group"):
        trained = [each._sharded_param_data for each in self.fsdp_params if each.sharded_param.requires_grad]
        fsdp.sync_replicas(trained, mesh_info.replicate_process_group, unit["device"])


PATCH = Patch(
    module=__name__,
    symptom="FSDP2 corrupts 4-bit weights in float storage, and does not shard those in uint8",
    links=("bitsandbytes-foundation/bitsandbytes#1945", "huggingface/accelerate#3983"),
    needs=(requirements.FSDP2_TORCH,),
    optional=("bitsandbytes",),
    uses=tuple(
        f"torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.{name}"
        for name in (
            "init_dtype_attrs",
            "all_gather_inputs",
            "init_all_gather_outputs",
            "init_unsharded_param",
            "reset_sharded_param",
            "_setattr_on_modules",
        )
    ),
    landed=(
        "accelerate.utils.fsdp_utils:_fsdp2_prepare_4bit_layers",
        "torch.distributed.fsdp:register_fsdp_packed_parameter",
    ),
    hooks=(Hook(fsdp2.UNIT, _make_unit), Hook(fsdp2.PREPARE_MODEL, _prepare_model, "accelerate>=1.6")),
)
