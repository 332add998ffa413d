"""A module's packings in state dicts: whole ones appear as the checkpoint's own tensors."""

from collections.abc import Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor, nn

from quantshard.core.layers import key_prefix
from quantshard.core.packing import Packing

keys_as_held = ContextVar("quantshard_keys_as_held", default=False)
"""While it is set, a state dict has each packing's one parameter, and loading one may go without it."""


class Packed(NamedTuple):
    """The parameter `name` of `module`, whose keys begin with `prefix`."""

    prefix: str
    module: nn.Module
    name: str
    packing: Packing

    @property
    def key(self) -> str:
        return self.prefix + self.name

    @property
    def stored_keys(self) -> list[str]:
        return [self.prefix + part.suffix for part in self.packing.parts]

    def split_entry(self, state_dict: MutableMapping[str, Any]) -> None:
        """Put the checkpoint's own tensors in the place of a whole packed weight."""
        weight = state_dict.get(self.key)
        if weight is not None and self._is_whole(weight):
            parts = self.packing.split(state_dict.pop(self.key))
            state_dict.update({self.prefix + suffix: value for suffix, value in parts.items()})

    def join_entries(self, state_dict: MutableMapping[str, Any]) -> None:
        """The reverse of `split_entry`."""
        parts = dict(zip(self.stored_keys, self.packing.parts, strict=True))
        if not any(key in state_dict for key in parts if key != self.key):
            return
        for key, part in parts.items():
            if key not in state_dict or (state_dict[key].dtype, state_dict[key].shape) != (part.dtype, part.shape):
                raise ValueError(f"The state dict must have {key}, as {part.dtype} of shape {part.shape}.")
        state_dict[self.key] = self.packing.join({part.suffix: state_dict.pop(key) for key, part in parts.items()})

    def _is_whole(self, weight: Tensor) -> bool:
        is_local = not (weight.is_meta or hasattr(weight, "placements"))
        return is_local and weight.ndim == 1 and weight.nbytes == self.packing.nbytes


def packed_in(module: nn.Module, prefix: str) -> list[Packed]:
    return [Packed(prefix, module, name, packing) for name, packing in vars(module).get("packings", {}).items()]


def packed_weights(model: nn.Module) -> Iterator[Packed]:
    for path, module in model.named_modules(remove_duplicate=False):
        yield from packed_in(module, key_prefix(path)) if "packings" in vars(module) else ()


def save_to_state_dict(module: nn.Module, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    nn.Module._save_to_state_dict(module, destination, prefix, keep_vars)
    if not (keep_vars or keys_as_held.get() or hasattr(module, "_in_fsdp")):  # FSDP insists on its own keys.
        for packed in packed_in(module, prefix):
            packed.split_entry(destination)


def load_from_state_dict(
    module: nn.Module, tensors: dict[str, Any], prefix: str, meta: object, strict: bool, missing: list[str], *args: Any
) -> None:
    for packed in packed_in(module, prefix):
        packed.join_entries(tensors)
    nn.Module._load_from_state_dict(module, tensors, prefix, meta, strict, missing, *args)
    for packed in packed_in(module, prefix):
        if keys_as_held.get() and packed.key in missing:
            missing.remove(packed.key)
