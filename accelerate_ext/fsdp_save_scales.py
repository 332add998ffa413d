"""A full state dict of a 4-bit model under FSDP has the scales, whether accelerate or torch makes it."""

from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from quantshard import core, ledger, scope
from quantshard.engines import access, fsdp, fsdp2
from quantshard.engines.fsdp1_state_dict import for_resuming
from quantshard.patch import Hook, Original, Patch
from quantshard.saving.gather import TORCH_STATE_DICT

_inside_accelerate = ContextVar("quantshard_inside_accelerate", default=False)


def _accelerate_state_dict(
    original: Original, accelerator: Any, model: Any, *args: object, **kwargs: object
) -> object:
    """Only some releases go through torch's function."""
    with scope.setting(_inside_accelerate, True):
        return _add_scales(model, original(accelerator, model, *args, **kwargs), {})


def _torch_state_dict(original: Original, model: Any, info: Any) -> object:
    if not (info.handle_model and info.full_state_dict and _wrapped_layers(model)) or _inside_accelerate.get():
        return original(model, info)
    scales: dict[str, Any] = {}

    def set_scales_aside(state_dict: Original) -> object:
        """torch looks each key up in the model, and fails on those of FSDP1's scales."""
        tensors = state_dict()
        for key in list(tensors):
            if any(key.endswith(each.suffixes) for each in core.known_formats):
                scales[key.replace("_orig_mod.", "")] = tensors.pop(key)
        return tensors

    with ledger.wrapping(model, "state_dict", set_scales_aside):
        state_dict = original(model, info)
    if info.ignore_frozen_params or for_resuming.get():
        return state_dict
    return _add_scales(model, state_dict, scales)


def _wrapped_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {prefix: layer for prefix, layer, _ in core.packed_layers(model) if fsdp.has_taken(layer)}


def _add_scales(model: nn.Module, state_dict: dict[str, Tensor], of_fsdp1: dict[str, Tensor]) -> dict[str, Tensor]:
    saved_as = {prefix: prefix.replace("_orig_mod.", "") for prefix in _wrapped_layers(model)}
    of_fsdp2 = {
        prefix: saved_as[prefix] for prefix, layer in _wrapped_layers(model).items() if fsdp2.FSDP2.holds(layer.weight)
    }
    scales = of_fsdp1 | access.read_scale_entries(model, bool(state_dict), of_fsdp2)  # It may be on rank 0 only.
    for prefix, _, found in core.packed_layers(model):
        if prefix in saved_as and f"{saved_as[prefix]}weight" in state_dict:
            state_dict.update({key: scales[key] for key in core.scale_keys(saved_as[prefix], found) if key in scales})
    return state_dict


def _training_state(original: Original, *args: object, **kwargs: object) -> object:
    with scope.setting(for_resuming, True):
        return original(*args, **kwargs)


PATCH = Patch(
    module=__name__,
    symptom="Under FSDP, a saved 4-bit model has no scales",
    links=("bitsandbytes-foundation/bitsandbytes#1405",),
    needs=("bitsandbytes",),
    requires=("fsdp1_packed_weights", "fsdp2_packed_weights"),
    landed="accelerate.utils.fsdp_4bit:fsdp2_add_quant_states",
    hooks=(
        Hook("accelerate.accelerator:Accelerator.get_state_dict", _accelerate_state_dict, ("model",)),
        Hook("accelerate.utils.fsdp_utils:_get_model_state_dict", _training_state),
        Hook(TORCH_STATE_DICT, _torch_state_dict, ("model", "info")),
    ),
)
