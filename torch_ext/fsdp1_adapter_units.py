"""Under FSDP1, each adapter matrix of a quantized model is a unit of its own. Those units cost the host less.

They stay apart, since names, optimizer groups and checkpoints follow the wrap policy.
"""

from typing import Any

import torch
from torch import nn

from quantshard.engines.fsdp import fsdp1
from quantshard.formats import has_packed
from quantshard.nn import quantized_weights
from quantshard.patching.patch import Hook, Patch, Proceed

_RUNTIME = "torch.distributed.fsdp._runtime_utils"


def _wrap(proceed: Proceed, self: Any, module: nn.Module, auto_wrap_policy: object) -> None:
    is_quantized = auto_wrap_policy and has_packed(module)
    proceed()
    for layer in self.fsdp_modules(self) if is_quantized else ():
        if layer is not self and layer._has_params and quantized_weights(layer):
            adapters = [unit for unit in layer.fsdp_modules(layer.module) if _is_trained(unit)]
            if sum(map(_size, adapters)) <= _size(layer):
                for unit in adapters:
                    unit.register_forward_pre_hook(_lift_limit)
                    unit.register_forward_pre_hook(_gather_for_backward)


def _is_trained(unit: Any) -> bool:
    return bool(unit._has_params and unit._flat_param.requires_grad)


def _size(unit: Any) -> int:
    return unit._flat_param._unpadded_unsharded_size.numel() * unit._flat_param.element_size()


def _lift_limit(unit: Any, args: object) -> None:
    """It makes the host wait for the GPU at every unit, and the layer's own suffices. FSDP checks it at the start."""
    if unit.limit_all_gathers and unit._is_root is False:
        unit.limit_all_gathers = False


@torch.compiler.disable
def _gather_for_backward(unit: Any, args: object) -> None:
    """A non-reentrant checkpoint would gather the unit to recompute it, release it, and gather it again."""
    from torch.distributed.fsdp._runtime_utils import _pre_backward_hook

    handle = unit._handle
    if torch._C._current_graph_task_id() == -1 or unit.mixed_precision.cast_forward_inputs:
        return
    accumulator = getattr(handle.flat_param, "_post_backward_hook_state", [None])[0]
    if accumulator and handle._needs_pre_backward_unshard and torch._C._will_engine_execute_node(accumulator):
        with torch.no_grad():
            _pre_backward_hook(unit, unit, handle, None)  # From here on FSDP passes the forward call through.


PATCH = Patch(
    module=__name__,
    symptom="FSDP1 gathers each adapter matrix three times a step, and waits for the GPU each time",
    requires=("fsdp1_packed_weights",),
    uses=(f"{_RUNTIME}:_pre_backward_hook",),
    proposed_to="torch",
    hooks=(Hook(fsdp1.WRAPPER, _wrap),),
)
