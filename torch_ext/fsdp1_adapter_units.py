"""Under FSDP1, the small units that hold a quantized model's adapter matrices cost less host time.

peft's wrap policy makes each adapter matrix an FSDP unit. They are not merged, because parameter names, optimizer
groups and checkpoints depend on that policy.
"""

import torch

from quantshard.engines.fsdp import fsdp1
from quantshard.formats import has_packed
from quantshard.nn import quantized_weights
from quantshard.patching import Hook, Patch, Proceed


def _wrap(proceed: Proceed, self: torch.nn.Module, module: torch.nn.Module, auto_wrap_policy: object) -> None:
    """Adds the two hooks below to each layer's adapter units, if together they are no larger than the layer."""
    is_quantized = auto_wrap_policy and has_packed(module)
    proceed()
    for layer in self.fsdp_modules(self) if is_quantized else ():
        if layer is not self and layer._has_params and quantized_weights(layer):
            adapters = [
                unit
                for unit in layer.fsdp_modules(layer.module)
                if unit._has_params and unit._flat_param.requires_grad
            ]
            if sum(map(_unsharded_bytes, adapters)) <= _unsharded_bytes(layer):
                for unit in adapters:
                    unit.register_forward_pre_hook(_lift_limit)
                    unit.register_forward_pre_hook(_gather_for_backward)


def _unsharded_bytes(unit: torch.nn.Module) -> int:
    return unit._flat_param._unpadded_unsharded_size.numel() * unit._flat_param.element_size()


def _lift_limit(unit: torch.nn.Module, args: object) -> None:
    """Turns `limit_all_gathers` off, which makes the host wait for the GPU at every unit.

    The enclosing layer's limit is enough. This waits until FSDP's lazy initialization has checked the setting.
    """
    if unit.limit_all_gathers and unit._is_root is False:
        unit.limit_all_gathers = False


@torch.compiler.disable
def _gather_for_backward(unit: torch.nn.Module, args: object) -> None:
    """During recomputation, gathers the unit once for both the forward and the backward pass.

    A non-reentrant checkpoint would gather the unit to recompute it, release it, and gather it again.
    """
    handle = unit._handle
    if torch._C._current_graph_task_id() == -1 or unit.mixed_precision.cast_forward_inputs:
        return
    accumulator = getattr(handle.flat_param, "_post_backward_hook_state", [None])[0]
    if accumulator and handle._needs_pre_backward_unshard and torch._C._will_engine_execute_node(accumulator):
        with torch.no_grad():  # After this call, FSDP passes the forward call through.
            torch.distributed.fsdp._runtime_utils._pre_backward_hook(unit, unit, handle, None)


PATCH = Patch(
    module=__name__,
    symptom="FSDP1 gathers each adapter matrix three times a step, and waits for the GPU each time",
    requires=("fsdp1_packed_weights",),
    uses=(
        "torch.distributed.fsdp._runtime_utils:_pre_backward_hook",
        "torch._C:_current_graph_task_id",
        "torch._C:_will_engine_execute_node",
    ),
    proposed_to="torch",
    hooks=(Hook(fsdp1.WRAPPER, _wrap),),
)
