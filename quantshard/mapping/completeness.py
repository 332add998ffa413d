"""Decides which parameters a checkpoint must have, and finds missing or misshapen ones from its headers alone."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from quantshard.checkpoint import Stored
from quantshard.mapping.key_map import KeyMap
from quantshard.mapping.stored_weights import StoredWeight

_HAS_LM_HEAD = re.compile("CausalLM|MaskedLM|LMHead|ConditionalGeneration")


def required_among(model: Any, missing: Iterable[str]) -> list[str]:
    """Those of the `missing` parameters that must not start from random values. The others are a new head.

    Only a class other than the checkpoint's own has a new head. A language model's head counts as new only if the
    config says that the checkpoint is of a model without one.
    """
    saved_as = model.config.architectures or ()
    if type(model).__name__ in saved_as:
        return list(missing)
    if model.base_model is model and "For" in type(model).__name__:
        # A task's class without a `base_model_prefix`. Only its numbered layers are sure not to be its head.
        return [key for key in missing if any(map(str.isdigit, key.split(".")))]
    lm_head = model.get_output_embeddings() if not saved_as or any(map(_HAS_LM_HEAD.search, saved_as)) else None
    required = model.base_model, lm_head
    prefixes = tuple(f"{path}." if path else "" for path, module in model.named_modules() if module in required)
    return [key for key in missing if key.startswith(prefixes) and "pooler" not in key.split(".")]


def require_parameters(
    key_map: KeyMap, tensors: Stored, weights: Iterable[StoredWeight], packed: Collection[StoredWeight]
) -> None:
    """Raise a `ValueError` if an unquantized tensor has the wrong shape, or a quantized checkpoint lacks a parameter.

    `weights` are all of the checkpoint's, and `packed` the quantized ones, which their format has checked.
    """
    packed_keys = {weight.key for weight in packed}
    stacks = [weight for weight in weights if weight.is_stack and weight.key not in packed_keys]
    for stack in stacks:
        _require_experts(stack)
    model, settled, needs_all = key_map.model, [*packed, *stacks], bool(packed)
    found = {id(key_map.empty.get(weight.key)) for weight in settled}
    for key in sorted(tensors.keys() - {key for weight in settled for key in weight.keys}):
        own, converter, _ = key_map.target(key)
        if converter:  # It may fill several parameters, in other shapes.
            needs_all = False
        elif own in key_map.empty:
            _require_shape(key, tensors[key], key_map.empty[own].shape)
        found.add(id(key_map.empty.get(own)))
    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    missing = (key for key, parameter in model.named_parameters() if needs_all and id(parameter) not in found)
    for key in required_among(model, missing):
        if not any(re.search(pattern, key) for pattern in optional):
            raise ValueError(f"{key} would be left at random values: the checkpoint lacks it")


def _require_experts(stack: StoredWeight) -> None:
    """Raise unless an unquantized stack has all of its experts, in the model's shape."""
    stack.require_all()
    for matrix in (each for each in stack.matrices if "weight" in each.tensors):
        site = stack.site(matrix, {})
        leading = (site.experts,) if site.experts else ()
        _require_shape(matrix.keys["weight"], matrix.tensors["weight"], (*leading, site.outputs, site.inputs))


def _require_shape(key: str, tensor: Any, shape: Iterable[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{key} has shape {tuple(tensor.shape)} in the checkpoint, but the model needs {(*shape,)}")
