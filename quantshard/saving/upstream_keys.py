"""Keeps packed parameters out of saved files, which must have the keys that the unpatched libraries expect.

A packed parameter is one flat buffer with all of a layer's quantized tensors. In a full state dict, those tensors
(`qweight`, `scales` and so on) replace it. A training checkpoint leaves it out: it is frozen, and resuming loads the
base model first.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from quantshard.engines.fsdp import fsdp2
from quantshard.engines.fsdp.fsdp1_state_dict import for_resuming
from quantshard.nn import UNUSED_TENSORS, QuantizedWeight, key_prefix, quantized_weights, show_packed
from quantshard.patching import Hook, Proceed, for_saving, scope
from quantshard.saving.full_state_dict import TORCH_STATE_DICT

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_ZERO3 = "zero3_partition_on_load"
_FRAGMENTS = "frozen_param_fragments"


def _packed_weights(model: nn.Module) -> list[QuantizedWeight]:
    """The model's packed weights. Each is listed with and without `_orig_mod.`, as state dicts differ."""
    found = [weight for weight in quantized_weights(model) if weight.packing]
    return found + [
        each._replace(prefix=each.prefix.replace("_orig_mod.", "")) for each in found if "_orig_mod." in each.prefix
    ]


def _unused_tensors(model: nn.Module) -> dict[str, object]:
    """The checkpoint's tensors that the model keeps only to save them again, such as scales of activations."""
    return {
        key_prefix(path).replace("_orig_mod.", "") + suffix: tensor
        for path, module in model.named_modules()
        for suffix, tensor in vars(module).get(UNUSED_TENSORS, {}).items()
    }


def as_stored(model: nn.Module, state_dict: Mapping[str, Any] | None) -> Any:
    """A full state dict with the checkpoint's own tensors in place of each packed parameter."""
    if not (state_dict and (weights := _packed_weights(model))):
        return state_dict
    tensors = dict(state_dict)
    for packed in weights:
        packed.split_entry(tensors)
    has_base = any(packed.stored_keys[0] in tensors for packed in weights)
    return tensors | _unused_tensors(model) if has_base else tensors


def _without_packed(model: nn.Module, state_dict: Any) -> Any:
    """Remove the packed parameters from `state_dict`, and return it."""
    for packed in _packed_weights(model) if state_dict else ():
        state_dict.pop(packed.key, None)
    return state_dict


def _with_packed_keys(proceed: Proceed) -> Any:
    """Run the hooked function while state dicts have the packed parameters themselves, under the model's keys."""
    with scope.setting(show_packed, True):
        return proceed()


def _full_state_dict(proceed: Proceed, model: nn.Module) -> object:
    return as_stored(model, _with_packed_keys(proceed))


def _torch_state_dict(proceed: Proceed, model: nn.Module, info: Any) -> object:
    """torch looks each key up in the model, so packed parameters are split only afterwards."""
    stays_packed = show_packed.get() or for_resuming.get() or not info.full_state_dict
    return _with_packed_keys(proceed) if stays_packed else _full_state_dict(proceed, model)


def _load_torch_state_dict(proceed: Proceed, model: nn.Module, state_dict: dict[str, Any]) -> object:
    """The inverse of `as_stored`: pack the checkpoint's tensors before torch loads them."""
    if not (weights := _packed_weights(model)):
        return proceed()
    unused = _unused_tensors(model)
    tensors = {key: tensor for key, tensor in state_dict.items() if key not in unused}
    for packed in weights:
        packed.join_entries(tensors)
    return proceed(state_dict=tensors)


def _training_state(proceed: Proceed, model: nn.Module) -> object:
    return _without_packed(model, _with_packed_keys(proceed))


def _consolidate(proceed: Proceed, self: nn.Module) -> object:
    return as_stored(self.module, proceed())


def _engine_state(proceed: Proceed, self: nn.Module) -> object:
    """DeepSpeed sets `_curr_ckpt_path` only while it writes a training checkpoint."""
    is_checkpoint = getattr(self, "_curr_ckpt_path", None) is not None
    return _training_state(proceed, self.module) if is_checkpoint else proceed()


def _frozen_parameters(proceed: Proceed, self: nn.Module) -> object:
    return _without_packed(self.module, proceed())


def _resume_engine(proceed: Proceed, self: nn.Module, checkpoint: dict[str, Any]) -> object:
    """DeepSpeed expects a saved partition of every frozen parameter, so each packed one gets its current one."""
    weights = {packed.key: packed.tensor for packed in _packed_weights(self.module)}
    if not weights:
        return proceed()
    if checkpoint.get(_FRAGMENTS) is not None:
        current = {key: getattr(weight, "ds_tensor", weight) for key, weight in weights.items()}
        checkpoint = {**checkpoint, _FRAGMENTS: {**checkpoint[_FRAGMENTS], **current}}
    return _with_packed_keys(lambda: proceed(checkpoint=checkpoint))


HOOKS = for_saving(
    Hook(TORCH_STATE_DICT, _torch_state_dict),
    Hook("torch.distributed.checkpoint.state_dict:_load_model_state_dict", _load_torch_state_dict),
    Hook("accelerate.accelerator:Accelerator.get_state_dict", _full_state_dict),
    Hook("accelerate.utils.fsdp_utils:_get_model_state_dict", _training_state),
    Hook("accelerate.utils.fsdp_utils:_set_model_state_dict", _with_packed_keys),
    Hook(fsdp2.PREPARE_MODEL, _with_packed_keys, "accelerate>=1.6"),
    Hook(f"{_ENGINE}._zero3_consolidated_16bit_state_dict", _consolidate, beside=_ZERO3),
    Hook(f"{_ENGINE}.module_state_dict", _engine_state, beside=_ZERO3),
    Hook(f"{_ENGINE}._get_zero_frozen_param_attributes", _frozen_parameters, beside=_ZERO3),
    Hook(f"{_ENGINE}.load_module_state_dict", _resume_engine, beside=_ZERO3),
)
