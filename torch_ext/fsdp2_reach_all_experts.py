"""Under FSDP2, ranks may route to different experts of a quantized model. An unused expert gets zero gradients."""

from typing import Any

from torch import nn

from quantshard.engines import units
from quantshard.engines.fsdp import fsdp2
from quantshard.nn import quantized_weights
from quantshard.patching import Patch, before, requirements


def _reach_all_experts(modules: list[nn.Module], mesh_info: Any) -> None:
    for module in modules if mesh_info.mesh.size() > 1 else ():
        # Experts that are already sharded belong to a nested unit.
        own = [each for each in units.experts_in(module) if not any(map(fsdp2.is_dtensor, each.parameters()))]
        if own and quantized_weights(module):
            units.reach_all_experts(module, own)


PATCH = Patch(
    module=__name__,
    symptom="FSDP2 hangs, or mixes up gradients, when ranks take different experts that have adapters",
    links=("pytorch/pytorch#158719",),
    needs=(requirements.FSDP2_TORCH,),
    requires=("fsdp2_packed_weights",),
    landed=(
        "accelerate.utils.fsdp_utils:_reduce_unused_experts",
        "torch.distributed.fsdp:FSDPModule.set_reduce_scatter_unused_params",  # Without it, the diff does nothing.
    ),
    hooks=(before(fsdp2.UNIT, _reach_all_experts),),
)
