"""A 4-bit weight's scales are partitioned, gathered and released with it.

They become a ZeRO-3 parameter that belongs to no module, so parameter lists and checkpoints keep their keys.
"""

from typing import Any

from torch import nn

from quantshard.distributed import reinterpret_as
from quantshard.engines import access
from quantshard.engines.sharding import scales_of
from quantshard.engines.zero3 import engine as zero3, sharded_scales
from quantshard.nn import quantized_weights
from quantshard.patching import Hook, Patch, Proceed, after, patcher

_INIT = f"{zero3.PARTITIONING}:Init"


def _convert_parameter(self: object, param: nn.Parameter) -> None:
    sharded_scales.carry_along(self, param)


def _partition_new_parameter(proceed: Proceed, self: Any, param: nn.Parameter) -> None:
    """Partitions a weight, and then its scales. They take the weight's dtype, so one all-gather moves both."""
    proceed()
    scales = scales_of(param)
    if scales is None or scales.in_engine or hasattr(self, "mics_comm_groups"):  # MiCS has a gather of its own.
        return
    words = reinterpret_as(scales.tensor.to(param.device), param.dtype, 4 * self.dp_world_size)
    # On NVMe, the scales would take as many swap buffers as the weights.
    with patcher.overriding(self, remote_device="cpu" if self.remote_device == "nvme" else self.remote_device):
        proceed(param=sharded_scales.attach(param, scales, words))


def _module_state_dict(proceed: Proceed, self: nn.Module) -> object:
    """Gathers the scales for a checkpoint, so that each rank's file has them in full, as it does unpatched."""
    state_dict = proceed()
    if getattr(self, "_curr_ckpt_path", None) is not None:  # Only then is every rank known to be here.
        saved = [layer for layer in quantized_weights(self.module) if state_dict.keys() & layer.scale_keys]
        state_dict.update(access.read_scale_entries(saved, keep=True))
    return state_dict


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3, every rank keeps all 4-bit scales",
    needs=("bitsandbytes",),
    requires=("checkpoint_scales", "save_gathered_model"),
    uses=(f"{_INIT}._all_gather", f"{_INIT}._partition"),
    proposed_to="deepspeed",
    hooks=(
        after(f"{_INIT}._convert_to_deepspeed_param", _convert_parameter),
        Hook(f"{_INIT}._zero_init_param", _partition_new_parameter),
        Hook("deepspeed.runtime.engine:DeepSpeedEngine.module_state_dict", _module_state_dict, saves=True),
    ),
)
