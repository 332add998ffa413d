"""Under FSDP2 the ranks of a quantized model may take different experts: an expert without tokens gets zeros."""

from typing import Any

from torch import nn

from quantshard.engines import units
from quantshard.engines.fsdp import fsdp2
from quantshard.nn import quantized_weights
from quantshard.patching.patch import Hook, Patch, Proceed
from quantshard.patching.requirements import FSDP2_TORCH


def _make_unit(proceed: Proceed, modules: list[nn.Module], mesh_info: Any) -> None:
    for module in modules if mesh_info.mesh.size() > 1 else ():
        # Those that are sharded already belong to a unit inside this one.
        own = [each for each in units.experts_in(module) if not any(map(fsdp2.FSDP2.holds, each.parameters()))]
        if own and quantized_weights(module):
            units.reach_all_experts(module, own)
    proceed()


PATCH = Patch(
    module=__name__,
    symptom="FSDP2 hangs, or mixes up gradients, when ranks take different experts that have adapters",
    links=("pytorch/pytorch#158719",),
    needs=(FSDP2_TORCH,),
    requires=("fsdp2_packed_weights",),
    landed=(
        "accelerate.utils.fsdp_utils:_reduce_unused_experts",
        "torch.distributed.fsdp:FSDPModule.set_reduce_scatter_unused_params",  # Without it, the diff does nothing.
    ),
    hooks=(Hook(fsdp2.UNIT, _make_unit),),
)
