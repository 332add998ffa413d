"""The engine saves a quantized weight's scales with it, and loads the checkpoints that it writes."""

import inspect
from typing import Any

import torch

from quantshard import core
from quantshard.engines import access
from quantshard.patch import Hook, Original, Patch
from quantshard.saving import gather as saving

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"


def _consolidate(original: Original, engine: Any, exclude_frozen_parameters: bool = False) -> object:
    state_dict = original(engine, exclude_frozen_parameters=exclude_frozen_parameters)
    if not exclude_frozen_parameters and (
        scales := access.read_scale_entries(engine.module, keep=state_dict is not None)
    ):
        state_dict.update(scales)
    return state_dict


def _save_16bit_model(original: Original, engine: Any, *args: object, **kwargs: object) -> object:
    if not inspect.signature(original).bind(engine, *args, **kwargs).arguments.get("exclude_frozen_parameters"):
        saving.refuse_quantized_experts(engine.module)
    return original(engine, *args, **kwargs)


def _load_module_state_dict(
    original: Original, engine: Any, checkpoint: Any, *args: object, **kwargs: object
) -> object:
    layers = list(core.packed_layers(engine.module))
    if not layers or not checkpoint.get("module") or kwargs.get("custom_load_fn"):
        return original(engine, checkpoint, *args, **kwargs)
    tensors = checkpoint["module"].copy()
    saved_scales = [
        {suffix: tensors.pop(prefix + suffix) for suffix in found.suffixes if prefix + suffix in tensors}
        for prefix, _, found in layers
    ]
    result = original(engine, {**checkpoint, "module": tensors}, *args, **kwargs)
    for (prefix, layer, found), entries in zip(layers, saved_scales, strict=True):
        if entries and _has_weight(checkpoint, prefix):
            found.restore(layer, entries)
    return result


def _has_weight(checkpoint: Any, prefix: str) -> bool:
    """Scales are restored only with the weight that they belong to."""
    key = f"{prefix}weight"
    fragments = checkpoint.get("frozen_param_fragments") or {}
    return key in fragments or (key in checkpoint["module"] and checkpoint["module"][key].numel() > 0)


def _restore_fragment(original: Original, engine: Any, param: torch.Tensor, saved: torch.Tensor) -> None:
    """DeepSpeed takes any int8 fragment for one of its own quantized partitions, and refuses it."""
    if core.is_packed(param) and saved.dtype == param.dtype:
        getattr(param, "ds_tensor", param).data.copy_(saved)
    else:
        original(engine, param, saved)


PATCH = Patch(
    module=__name__,
    symptom="save_16bit_model drops the scales, and load_checkpoint rejects the engine's own checkpoint",
    needs=("bitsandbytes",),
    landed="deepspeed.runtime.engine:DeepSpeedEngine._split_off_scales",
    hooks=(
        Hook(f"{_ENGINE}._zero3_consolidated_16bit_state_dict", _consolidate, ("exclude_frozen_parameters",)),
        Hook(f"{_ENGINE}.save_16bit_model", _save_16bit_model, ("exclude_frozen_parameters",)),
        Hook(f"{_ENGINE}.load_module_state_dict", _load_module_state_dict, ("checkpoint",)),
        Hook(f"{_ENGINE}._restore_frozen_param_fragment", _restore_fragment, ("param", "saved"), "deepspeed>=0.20.3"),
    ),
)
