"""At stage 3, the engine never moves the whole model to the device.

It does so today when no parameter is partitioned yet, just before ZeRO-3 moves, broadcasts and partitions them
one at a time anyway.
"""

from contextlib import ExitStack
from typing import Any

import torch

from quantshard.ledger import wrapping
from quantshard.patch import Hook, Original, Patch
from quantshard.sharding import packed
from quantshard.sharding.access import is_partitioned

CONFIGURE_MODEL = "deepspeed.runtime.engine:DeepSpeedEngine._configure_distributed_model"


def _configure_model(original: Original, engine: Any, model: torch.nn.Module) -> None:
    parameters = list(model.parameters())
    loaded_in_shares = any(hasattr(parameter, "_zero_attributes") for parameter in parameters)
    built_by_zero_init = any(map(is_partitioned, parameters)) and not loaded_in_shares
    # Expert- and tensor-parallel parameters are broadcast within groups of their own.
    has_own_groups = any(hasattr(p, "allreduce") or hasattr(p, "tensor_model_parallel") for p in parameters)
    if not engine.zero_optimization_partition_weights() or built_by_zero_init or has_own_groups:
        return original(engine, model)

    stays_in_place = engine.dont_change_device
    with ExitStack() as stack:
        stack.callback(setattr, engine, "dont_change_device", stays_in_place)
        engine.dont_change_device = True
        stack.enter_context(wrapping(engine, "_broadcast_model", lambda broadcast: None))
        if hasattr(engine, "_cast_module_mixed_precision"):
            stack.enter_context(wrapping(engine, "_cast_module_mixed_precision", _cast_every_parameter))
        original(engine, model)

    for parameter in filter(is_partitioned, parameters):
        _cast_partition(parameter)
    if not stays_in_place:
        _move_all_but_parameters(model, engine.device)


def _cast_every_parameter(cast: Original, dtype: Any, buffer_dtype: Any, is_zero_init_model: bool, *args: Any) -> None:
    """`zero.Init` builds a model in the engine's dtype, so the engine skips its cast. A sharded load does not."""
    cast(dtype, buffer_dtype, False, *args)


def _cast_partition(parameter: Any) -> None:
    partition = parameter.ds_tensor
    if packed.is_packed(parameter) or partition.dtype == parameter.dtype:
        return
    if partition.final_location is not None or parameter.ds_secondary_tensor is not None:
        dtype = parameter.dtype  # On NVMe, or partitioned twice: let DeepSpeed lay it out again.
        parameter.all_gather()
        parameter.data, parameter.ds_tensor, parameter.ds_secondary_tensor = parameter.data.to(dtype), None, None
        parameter.partition()
    else:
        cast = partition.to(parameter.dtype)
        partition.data = cast.pin_memory() if partition.is_pinned() else cast


def _move_all_but_parameters(model: torch.nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module._buffers.items():
            module._buffers[name] = None if buffer is None else buffer.to(device)
        for parameter in module.parameters(recurse=False):
            if type(parameter).__name__ in ("Params4bit", "Int8Params") and not is_partitioned(parameter):
                _quantize_on(device, parameter)
        packed.follow_weight(module)


def _quantize_on(device: torch.device, weight: Any) -> None:
    """bitsandbytes quantizes a weight, and moves its scales, as a side effect of `to(device)`."""
    origin = weight.device
    moved = weight.to(device)
    weight.data = moved.data.to(origin)
    if packed.is_8bit(weight) and moved.SCB is not None:
        weight.SCB = moved.SCB


PATCH = Patch(
    id="engine_partition_detection",
    library="deepspeed",
    symptom="At stage 3, deepspeed.initialize moves a whole unpartitioned model to every GPU",
    links=("deepspeedai/DeepSpeed#5575", "deepspeedai/DeepSpeed#5631", "deepspeedai/DeepSpeed#5660"),
    uses=("deepspeed.runtime.engine:DeepSpeedEngine._broadcast_model",),
    landed="deepspeed.runtime.engine:DeepSpeedEngine._zero3_can_place_params",
    hooks=(Hook(CONFIGURE_MODEL, _configure_model, ("model",)),),
)
