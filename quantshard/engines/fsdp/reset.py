"""Makes FSDP ready for a new step after an exception has interrupted one. Nothing here communicates."""

from typing import Any

from torch import nn

from quantshard.engines.fsdp import fsdp2
from quantshard.engines.towers import passes


def reset_interrupted_step(model: nn.Module) -> None:
    """Reshard all parameters, drop all gradients, and clear what FSDP tracks between forward and backward."""
    passes.abandon_backward(model)
    for module in model.modules():
        if "_fsdp_wrapped_module" in module._modules and module._is_root:
            _reset_fsdp1(module)
        elif hasattr(module, "_get_fsdp_state") and module._get_fsdp_state()._is_root:
            _reset_fsdp2(module._get_fsdp_state())
    model.zero_grad()


def _reset_fsdp1(root: Any) -> None:
    from torch.distributed.fsdp._common_utils import HandleTrainingState
    from torch.distributed.fsdp._runtime_utils import _post_backward_final_callback

    root._device_handle.synchronize()
    for handle in root._all_handles:
        handle._training_state = HandleTrainingState.IDLE
        handle.flat_param.grad = None
        handle.flat_param._post_backward_called = False
        vars(handle.flat_param).pop("_saved_grad_shard", None)
    _post_backward_final_callback(root, root)
    for handle in root._all_handles:
        if handle._use_orig_params:  # A unit that is never sharded would keep the forward pass's views.
            handle._use_sharded_views()


def _reset_fsdp2(root: Any) -> None:
    """Reset every unit by hand. torch's `reset_iter_state` is new, and keeps the unsharded gradients."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

    root._device_handle.synchronize()
    for state in root._state_ctx.all_states:
        state._training_state = TrainingState.IDLE
        state._modules_to_run_forward.clear()
        for group in fsdp2.units_of(state):
            group._training_state = TrainingState.IDLE
            group._partial_reduce_output = None
            group.finalize_backward()
            group.reshard()
            for parameter in group.fsdp_params:
                parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None
    root._comm_ctx.all_gather_state = None
    root._comm_ctx.post_forward_order.clear()
    root._state_ctx.iter_forward_root = None
    root._state_ctx.post_backward_final_callback_queued = False
