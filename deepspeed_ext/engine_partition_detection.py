"""At stage 3, the engine never moves the full model to the device.

DeepSpeed does so when no parameter is partitioned yet, although ZeRO-3 then moves, broadcasts and partitions the
parameters one at a time anyway.
"""

import torch

from quantshard.distributed import ShardedParameter
from quantshard.engines.zero3 import engine as zero3, partitions
from quantshard.formats import format_owning
from quantshard.nn import prepare_layers
from quantshard.patching import Hook, Patch, Proceed, patcher


def _configure_model(proceed: Proceed, self: torch.nn.Module, model: torch.nn.Module) -> None:
    parameters = list(model.parameters())
    # Expert- and tensor-parallel parameters are broadcast within groups of their own.
    marked = (hasattr(p, "allreduce") or hasattr(p, "tensor_model_parallel") for p in parameters)
    has_own_groups = self.mpu is not None or any(marked)
    is_partitioned = any(map(partitions.is_partitioned, parameters))
    if not self.zero_optimization_partition_weights() or is_partitioned or has_own_groups:
        return proceed()

    with (
        patcher.overriding(self, dont_change_device=True),
        patcher.wrapping(self, "_broadcast_model", lambda broadcast: None),
    ):
        proceed()
    if not self.dont_change_device:
        _move_all_but_parameters(model, self.device)


def _move_all_but_parameters(model: torch.nn.Module, device: torch.device) -> None:
    """Does what `model.to(device)` would, except that the parameters' data stays where it is."""
    for module in model.modules():
        for name, buffer in module._buffers.items():
            module._buffers[name] = None if buffer is None else buffer.to(device)
    for weight in model.parameters():
        if format_owning(weight) and not isinstance(weight, ShardedParameter):
            origin, moved = weight.device, weight.to(device)  # That also quantizes it, and moves its scales.
            weight.data = moved.data.to(origin)
            vars(weight).update({key: value for key, value in vars(moved).items() if torch.is_tensor(value)})
    prepare_layers(model)


PATCH = Patch(
    module=__name__,
    symptom="At stage 3, deepspeed.initialize moves a whole unpartitioned model to every GPU",
    links=("deepspeedai/DeepSpeed#5575", "deepspeedai/DeepSpeed#5631", "deepspeedai/DeepSpeed#5660"),
    uses=("deepspeed.runtime.engine:DeepSpeedEngine._broadcast_model",),
    landed=("deepspeed.runtime.engine:DeepSpeedEngine._zero3_can_place_params",),
    hooks=(Hook(zero3.CONFIGURE_MODEL, _configure_model),),
)
