"""State dict methods for a module with packings: a full packed weight appears as the checkpoint's own tensors."""

from contextvars import ContextVar
from typing import Any

from torch import nn

from quantshard.nn.weights import quantized_weights

show_packed = ContextVar("quantshard_show_packed", default=False)
"""While this flag is set, state dicts and `layer.weight` give the flat packed parameter, and a state dict that is
loaded may lack it. Engines and loaders need that, since they manage the parameter itself."""
UNUSED_TENSORS = "_unused_tensors"
"""A module's attribute for its tensors among `Format.unused`, which are kept to be saved again."""
CHECKPOINT_KEYS = "_checkpoint_keys"
"""A model's attribute that gives the state dict's key for each of its checkpoint's, or a list with one per expert."""


def save_to_state_dict(module: nn.Module, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    nn.Module._save_to_state_dict(module, destination, prefix, keep_vars)
    if not (keep_vars or show_packed.get() or hasattr(module, "_in_fsdp")):  # FSDP insists on its own keys.
        for weight in quantized_weights(module, prefix, recurse=False):
            weight.split_entry(destination)


def load_from_state_dict(
    module: nn.Module, tensors: dict[str, Any], prefix: str, meta: object, strict: bool, missing: list[str], *args: Any
) -> None:
    weights = quantized_weights(module, prefix, recurse=False)
    for weight in weights:
        weight.join_entries(tensors)
    nn.Module._load_from_state_dict(module, tensors, prefix, meta, strict, missing, *args)
    for key in {weight.key for weight in weights}.intersection(missing) if show_packed.get() else ():
        missing.remove(key)
