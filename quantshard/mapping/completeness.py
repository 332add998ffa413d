"""Tells from a checkpoint's headers what a load finds out only at its end: a missing or misshapen parameter."""

import re
from collections.abc import Collection

from quantshard.checkpoint import Stored
from quantshard.mapping.key_map import KeyMap
from quantshard.mapping.stored_weights import StoredWeight


def require_parameters(key_map: KeyMap, tensors: Stored, settled: Collection[StoredWeight], needs_all: bool) -> None:
    """Raise a `ValueError` if a tensor has the wrong shape or, with `needs_all`, if a parameter has no tensor.

    `settled` has the weights that are checked elsewhere: quantized ones, and stacks of experts.
    """
    model, found = key_map.model, {id(key_map.empty.get(weight.key)) for weight in settled}
    for key in sorted(tensors.keys() - {key for weight in settled for key in weight.keys}):
        (own, converter, _), tensor = key_map.target(key), tensors[key]
        if converter:  # It may fill several parameters, in other shapes.
            needs_all = False
        elif own in key_map.empty and tuple(tensor.shape) != (shape := tuple(key_map.empty[own].shape)):
            raise ValueError(f"{key} has shape {tuple(tensor.shape)} in the checkpoint, but the model needs {shape}")
        found.add(id(key_map.empty.get(own)))
    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    for key, parameter in model.named_parameters() if needs_all else ():
        if id(parameter) not in found and not any(re.search(pattern, key) for pattern in optional):
            raise ValueError(f"{key} would be left at random values: the checkpoint lacks it")
