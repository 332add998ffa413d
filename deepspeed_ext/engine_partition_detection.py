"""At stage 3, the engine never moves the whole model to the device.

It does so today when no parameter is partitioned yet, just before ZeRO-3 moves, broadcasts and partitions them
one at a time anyway.
"""

from typing import Any

import torch

from quantshard import core, ledger
from quantshard.engines import zero3, zero3_partitions
from quantshard.patch import Hook, Original, Patch


def _configure_model(original: Original, engine: Any, model: torch.nn.Module) -> None:
    parameters = list(model.parameters())
    # Expert- and tensor-parallel parameters are broadcast within groups of their own.
    has_own_groups = any(hasattr(p, "allreduce") or hasattr(p, "tensor_model_parallel") for p in parameters)
    if (
        not engine.zero_optimization_partition_weights()
        or any(map(zero3_partitions.is_partitioned, parameters))
        or has_own_groups
    ):
        return original(engine, model)

    stays_in_place, engine.dont_change_device = engine.dont_change_device, True
    try:
        with ledger.wrapping(engine, "_broadcast_model", lambda broadcast: None):
            original(engine, model)
    finally:
        engine.dont_change_device = stays_in_place
    if not stays_in_place:
        _move_all_but_parameters(model, engine.device)


def _move_all_but_parameters(model: torch.nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module._buffers.items():
            module._buffers[name] = None if buffer is None else buffer.to(device)
    for weight in model.parameters():
        if core.owner_of(weight) and not isinstance(weight, core.Sharded):
            origin, moved = weight.device, weight.to(device)  # That also quantizes it, and moves its scales.
            weight.data = moved.data.to(origin)
            vars(weight).update({key: value for key, value in vars(moved).items() if torch.is_tensor(value)})
    core.prepare_layers(model)


PATCH = Patch(
    module=__name__,
    symptom="At stage 3, deepspeed.initialize moves a whole unpartitioned model to every GPU",
    links=("deepspeedai/DeepSpeed#5575", "deepspeedai/DeepSpeed#5631", "deepspeedai/DeepSpeed#5660"),
    uses=("deepspeed.runtime.engine:DeepSpeedEngine._broadcast_model",),
    landed="deepspeed.runtime.engine:DeepSpeedEngine._zero3_can_place_params",
    hooks=(Hook(zero3.CONFIGURE_MODEL, _configure_model, ("model",)),),
)
