"""The engine saves a quantized weight's scales with it, and loads the checkpoints that it writes."""

from typing import Any

from torch import Tensor, nn

from quantshard import saving
from quantshard.engines import access
from quantshard.formats import is_packed
from quantshard.nn import quantized_weights
from quantshard.patching import Hook, Patch, Proceed, before, for_saving

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"


def _consolidate(proceed: Proceed, self: nn.Module, exclude_frozen_parameters: bool) -> object:
    """Adds the scales to the state dict that ZeRO-3 gathers on rank 0."""
    state_dict, layers = proceed(), [] if exclude_frozen_parameters else quantized_weights(self.module)
    if scales := access.read_scale_entries(layers, keep=state_dict is not None):  # Only rank 0 has one.
        state_dict.update(scales)
    return state_dict


def _refuse_quantized_experts(self: nn.Module, exclude_frozen_parameters: bool) -> None:
    if not exclude_frozen_parameters:
        saving.refuse_quantized_experts(self.module)


def _load_module_state_dict(proceed: Proceed, self: nn.Module, checkpoint: Any, custom_load_fn: object) -> object:
    """Loads a checkpoint without its scales, which DeepSpeed would reject, and then restores them itself."""
    layers = [weight for weight in quantized_weights(self.module) if weight.scale_keys]
    if not layers or not checkpoint.get("module") or custom_load_fn:
        return proceed()
    tensors, fragments = checkpoint["module"].copy(), checkpoint.get("frozen_param_fragments") or {}
    saved = {key: tensors.pop(key) for layer in layers for key in layer.scale_keys if key in tensors}
    result = proceed(checkpoint={**checkpoint, "module": tensors})
    for layer in layers:  # Scales are restored only with the weight that they belong to.
        entries = {key.removeprefix(layer.prefix): saved[key] for key in layer.scale_keys if key in saved}
        if entries and (layer.key in fragments or len(tensors.get(layer.key, ()))):
            layer.format.restore(layer.module, entries)
    return result


def _restore_fragment(proceed: Proceed, param: Tensor, saved: Tensor) -> None:
    """Copies a packed weight's partition back. DeepSpeed would mistake int8 for its own quantization, and refuse."""
    if is_packed(param) and saved.dtype == param.dtype:
        getattr(param, "ds_tensor", param).data.copy_(saved)
    else:
        proceed()


PATCH = Patch(
    module=__name__,
    symptom="save_16bit_model drops the scales, and load_checkpoint rejects the engine's own checkpoint",
    needs=("bitsandbytes",),
    landed=("deepspeed.runtime.engine:pop_scales",),
    hooks=for_saving(
        Hook(f"{_ENGINE}._zero3_consolidated_16bit_state_dict", _consolidate),
        before(f"{_ENGINE}.save_16bit_model", _refuse_quantized_experts),
        Hook(f"{_ENGINE}.load_module_state_dict", _load_module_state_dict),
        Hook(f"{_ENGINE}._restore_frozen_param_fragment", _restore_fragment, "deepspeed>=0.20.3"),
    ),
)
