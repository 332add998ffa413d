"""A full state dict of a 4-bit model under FSDP has the scales, whether accelerate or torch makes it."""

from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from quantshard import saving
from quantshard.engines import access
from quantshard.engines.fsdp import common as fsdp, fsdp2
from quantshard.engines.fsdp.fsdp1_state_dict import for_resuming
from quantshard.nn import QuantizedWeight
from quantshard.patching import Hook, Patch, Proceed, for_saving, patcher, scope

_inside_accelerate = ContextVar("quantshard_inside_accelerate", default=False)


def _accelerate_state_dict(proceed: Proceed, model: nn.Module) -> object:
    """Adds the scales to accelerate's state dict. Only some releases build it with torch's function."""
    with scope.setting(_inside_accelerate, True):
        return _add_scales(_weights_with_scales(model), proceed(), {})


def _torch_state_dict(proceed: Proceed, model: nn.Module, info: Any) -> object:
    """Adds the scales to the full state dict that `torch.distributed.checkpoint` builds."""
    if not (info.handle_model and info.full_state_dict and (layers := _weights_with_scales(model))):
        return proceed()
    scale_keys, scales = {key for layer in layers for key in layer.scale_keys}, {}

    def set_scales_aside(state_dict: Proceed) -> object:
        """Removes the scales for now, since torch looks each key up in the model and would fail on theirs."""
        tensors = state_dict()
        scales.update(
            {
                _without_compile_prefix(key): tensors.pop(key)
                for key in list(tensors)
                if _without_compile_prefix(key) in scale_keys
            }
        )
        return tensors

    with patcher.wrapping(model, "state_dict", set_scales_aside):
        state_dict = proceed()
    if _inside_accelerate.get():  # `_accelerate_state_dict` will gather FSDP2's scales.
        return state_dict and state_dict | scales
    return state_dict if info.ignore_frozen_params or for_resuming.get() else _add_scales(layers, state_dict, scales)


def _without_compile_prefix(key: str) -> str:
    return key.replace("_orig_mod.", "")


def _weights_with_scales(model: nn.Module) -> list[QuantizedWeight]:
    return [
        layer._replace(prefix=_without_compile_prefix(layer.prefix))
        for layer in fsdp.taken_weights(model)
        if layer.scale_keys
    ]


def _add_scales(
    layers: list[QuantizedWeight], state_dict: dict[str, Tensor], fsdp1_scales: dict[str, Tensor]
) -> object:
    """Gathers FSDP2's scales, and puts all scales beside their weights in `state_dict`. Every rank must call it."""
    fsdp2_layers = [layer for layer in layers if fsdp2.is_dtensor(layer.tensor)]
    scales = fsdp1_scales | access.read_scale_entries(fsdp2_layers, keep=bool(state_dict))  # It may be on rank 0 only.
    for layer in layers:
        if layer.key in state_dict:
            state_dict.update({key: scales[key] for key in layer.scale_keys if key in scales})
    return state_dict


def _training_state(proceed: Proceed) -> object:
    """Marks the state dict as one for resuming, which needs no scales."""
    with scope.setting(for_resuming, True):
        return proceed()


PATCH = Patch(
    module=__name__,
    symptom="Under FSDP, a saved 4-bit model has no scales",
    links=("bitsandbytes-foundation/bitsandbytes#1405",),
    needs=("bitsandbytes",),
    extends=("fsdp1_packed_weights", "fsdp2_packed_weights"),
    landed=("accelerate.utils.fsdp_utils:fsdp_add_quant_states",),
    hooks=for_saving(
        Hook("accelerate.accelerator:Accelerator.get_state_dict", _accelerate_state_dict),
        Hook("accelerate.utils.fsdp_utils:_get_model_state_dict", _training_state),
        Hook(saving.TORCH_STATE_DICT, _torch_state_dict),
    ),
)
