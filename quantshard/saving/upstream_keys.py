"""Keeps a packing's one parameter out of files.

A whole state dict has the checkpoint's own tensors in its place. A training state goes without it: it is frozen, and
resuming loads the base model first.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from quantshard.engines.fsdp import fsdp2
from quantshard.engines.fsdp.fsdp1_state_dict import for_resuming
from quantshard.nn import UNUSED_TENSORS, QuantizedWeight, key_prefix, quantized_weights, show_packed
from quantshard.patching import scope
from quantshard.patching.patch import Hook, Proceed, for_saving
from quantshard.saving.gathering import TORCH_STATE_DICT

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_ZERO3 = "zero3_partition_on_load"
_FRAGMENTS = "frozen_param_fragments"


def _weights(model: nn.Module) -> list[QuantizedWeight]:
    """Some state dicts keep torch.compile's wrapper in their keys."""
    found = [weight for weight in quantized_weights(model) if weight.packing]
    return found + [
        each._replace(prefix=each.prefix.replace("_orig_mod.", "")) for each in found if "_orig_mod." in each.prefix
    ]


def _unused_tensors(model: nn.Module) -> dict[str, object]:
    return {
        key_prefix(path).replace("_orig_mod.", "") + suffix: tensor
        for path, module in model.named_modules()
        for suffix, tensor in vars(module).get(UNUSED_TENSORS, {}).items()
    }


def as_stored(model: nn.Module, state_dict: Mapping[str, Any] | None) -> Any:
    if not (state_dict and (weights := _weights(model))):
        return state_dict
    tensors = dict(state_dict)
    for packed in weights:
        packed.split_entry(tensors)
    has_base = any(packed.stored_keys[0] in tensors for packed in weights)
    return tensors | _unused_tensors(model) if has_base else tensors


def _without_packed(model: nn.Module, state_dict: Any) -> Any:
    for packed in _weights(model) if state_dict else ():
        state_dict.pop(packed.key, None)
    return state_dict


def _whole_state_dict(proceed: Proceed, model: nn.Module) -> object:
    with scope.setting(show_packed, True):
        return as_stored(model, proceed())


def _torch_state_dict(proceed: Proceed, model: nn.Module, info: Any) -> object:
    """torch looks each key up in the model."""
    stays_packed = show_packed.get() or for_resuming.get() or not info.full_state_dict
    with scope.setting(show_packed, True):
        state_dict = proceed()
    return state_dict if stays_packed else as_stored(model, state_dict)


def _load_torch_state_dict(proceed: Proceed, model: nn.Module, state_dict: dict[str, Any]) -> object:
    if not (weights := _weights(model)):
        return proceed()
    unused = _unused_tensors(model)
    tensors = {key: tensor for key, tensor in state_dict.items() if key not in unused}
    for packed in weights:
        packed.join_entries(tensors)
    return proceed(state_dict=tensors)


def _training_state(proceed: Proceed, model: nn.Module) -> object:
    with scope.setting(show_packed, True):
        return _without_packed(model, proceed())


def _as_held(proceed: Proceed) -> object:
    with scope.setting(show_packed, True):
        return proceed()


def _consolidate(proceed: Proceed, self: nn.Module) -> object:
    return as_stored(self.module, proceed())


def _engine_state(proceed: Proceed, self: nn.Module) -> object:
    is_checkpoint = getattr(self, "_curr_ckpt_path", None) is not None
    return _training_state(proceed, self.module) if is_checkpoint else proceed()


def _frozen_parameters(proceed: Proceed, self: nn.Module) -> object:
    return _without_packed(self.module, proceed())


def _resume_engine(proceed: Proceed, self: nn.Module, checkpoint: dict[str, Any]) -> object:
    """DeepSpeed wants a fragment for every frozen parameter, so a packed one is given its own."""
    weights = {packed.key: packed.tensor for packed in _weights(self.module)}
    if not weights:
        return proceed()
    if checkpoint.get(_FRAGMENTS) is not None:
        own = {key: getattr(weight, "ds_tensor", weight) for key, weight in weights.items()}
        checkpoint = {**checkpoint, _FRAGMENTS: {**checkpoint[_FRAGMENTS], **own}}
    with scope.setting(show_packed, True):
        return proceed(checkpoint=checkpoint)


HOOKS = for_saving(
    Hook(TORCH_STATE_DICT, _torch_state_dict),
    Hook("torch.distributed.checkpoint.state_dict:_load_model_state_dict", _load_torch_state_dict),
    Hook("accelerate.accelerator:Accelerator.get_state_dict", _whole_state_dict),
    Hook("accelerate.utils.fsdp_utils:_get_model_state_dict", _training_state),
    Hook("accelerate.utils.fsdp_utils:_set_model_state_dict", _as_held),
    Hook(fsdp2.PREPARE_MODEL, _as_held, "accelerate>=1.6"),
    Hook(f"{_ENGINE}._zero3_consolidated_16bit_state_dict", _consolidate, beside=_ZERO3),
    Hook(f"{_ENGINE}.module_state_dict", _engine_state, beside=_ZERO3),
    Hook(f"{_ENGINE}._get_zero_frozen_param_attributes", _frozen_parameters, beside=_ZERO3),
    Hook(f"{_ENGINE}.load_module_state_dict", _resume_engine, beside=_ZERO3),
)
