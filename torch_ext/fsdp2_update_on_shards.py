"""Adam updates the adapter of a quantized model on each rank's own shards, without DTensor's dispatch."""

from typing import Any

import torch

from quantshard.engines.fsdp import fsdp2
from quantshard.nn import quantized_weights
from quantshard.patching import Hook, Patch, Proceed, requirements

_PER_PARAMETER = ("params", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")


def _mark_parameters(proceed: Proceed, self: Any, modules: list[torch.nn.Module]) -> None:
    """Marks the parameters of an FSDP2 unit that holds quantized weights."""
    is_quantized = any(map(quantized_weights, modules))
    proceed()
    for record in self.fsdp_params if is_quantized else ():
        record.sharded_param._in_quantized_unit = True


def _adam(proceed: Proceed, params: list[torch.Tensor], differentiable: bool, **options: Any) -> None:
    """Runs Adam on local tensors if parameters, gradients and state are sharded alike. The update is elementwise."""
    if (
        torch.compiler.is_compiling()
        or differentiable
        or not any("_in_quantized_unit" in vars(each) for each in params)
    ):
        return proceed()
    lists = {name: tensors for name, tensors in {"params": params, **options}.items() if name in _PER_PARAMETER}
    layouts = [[getattr(each, "placements", None) for each in tensors] for tensors in lists.values() if tensors]
    if None in layouts[0] or any(each != layouts[0] for each in layouts):
        return proceed()
    return proceed(**{name: [each._local_tensor for each in tensors] for name, tensors in lists.items()})


PATCH = Patch(
    module=__name__,
    symptom="Under FSDP2, Adam works out each adapter tensor's sharding anew for each of its operations",
    needs=(requirements.FSDP2_TORCH,),
    requires=("fsdp2_packed_weights",),
    proposed_to="torch",
    hooks=(Hook(fsdp2.UNIT, _mark_parameters), Hook("torch.optim.adam:adam", _adam)),
)
