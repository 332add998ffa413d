"""A full state dict of a 4-bit model under FSDP has the scales, whether accelerate or torch makes it."""

from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from quantshard import saving
from quantshard.engines import access
from quantshard.engines.fsdp import common as fsdp
from quantshard.engines.fsdp import fsdp2
from quantshard.engines.fsdp.fsdp1_state_dict import for_resuming
from quantshard.nn import QuantizedWeight
from quantshard.patching import patcher, scope
from quantshard.patching.patch import Hook, Patch, Proceed, for_saving

_inside_accelerate = ContextVar("quantshard_inside_accelerate", default=False)


def _accelerate_state_dict(proceed: Proceed, model: nn.Module) -> object:
    """Only some releases go through torch's function."""
    with scope.setting(_inside_accelerate, True):
        return _add_scales(_layers(model), proceed(), {})


def _torch_state_dict(proceed: Proceed, model: nn.Module, info: Any) -> object:
    if not (info.handle_model and info.full_state_dict and (layers := _layers(model))):
        return proceed()
    scale_keys, scales = {key for layer in layers for key in layer.scale_keys}, {}

    def set_scales_aside(state_dict: Proceed) -> object:
        """torch looks each key up in the model, and fails on those of scales."""
        tensors = state_dict()
        scales.update({_saved_as(key): tensors.pop(key) for key in list(tensors) if _saved_as(key) in scale_keys})
        return tensors

    with patcher.wrapping(model, "state_dict", set_scales_aside):
        state_dict = proceed()
    if _inside_accelerate.get():  # Which gathers FSDP2's scales itself.
        return state_dict and state_dict | scales
    return state_dict if info.ignore_frozen_params or for_resuming.get() else _add_scales(layers, state_dict, scales)


def _saved_as(key: str) -> str:
    return key.replace("_orig_mod.", "")


def _layers(model: nn.Module) -> list[QuantizedWeight]:
    return [layer._replace(prefix=_saved_as(layer.prefix)) for layer in fsdp.taken_weights(model) if layer.scale_keys]


def _add_scales(layers: list[QuantizedWeight], state_dict: dict[str, Tensor], of_fsdp1: dict[str, Tensor]) -> object:
    of_fsdp2 = [layer for layer in layers if fsdp2.FSDP2.holds(layer.tensor)]
    scales = of_fsdp1 | access.read_scale_entries(of_fsdp2, keep=bool(state_dict))  # It may be on rank 0 only.
    for layer in layers:
        if layer.key in state_dict:
            state_dict.update({key: scales[key] for key in layer.scale_keys if key in scales})
    return state_dict


def _training_state(proceed: Proceed) -> object:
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
