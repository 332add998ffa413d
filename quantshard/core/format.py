"""What a weight format provides, and the questions that the rest of the code asks about any format's weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from quantshard.core.reader import Request
from quantshard.core.scales import Scales

ALIGNMENT = 16
"""CUDA kernels read a packed weight this many bytes at a time, and crash unless it starts at a multiple."""


class Opened(NamedTuple):
    """A packed layer of a checkpoint, of which any window can be decoded without the rest."""

    shape: tuple[int, int]
    """Outputs and inputs."""
    window: Callable[[Mapping[str, Tensor], range, range], Tensor]
    """From the layer's tensors by suffix, some outputs and some inputs, to a new tensor."""


class Format(Protocol):
    """A layer's `weight` is one frozen parameter of packed bytes. A subclass may leave out the members with a body."""

    name: str
    suffixes: tuple[str, ...] = ()
    """The keys that a layer may save beside `weight`."""
    takes_plain_weight: bool = True
    """Whether the layer runs on a plain tensor of the same bytes, in any dtype and padded, which FSDP gives it."""

    def handles(self, settings: Mapping[str, object]) -> bool:
        """Whether a quantization config with these fields asks for this format."""

    def owns(self, parameter: Tensor) -> bool:
        """Whether this is one of the format's weights, packed or still waiting for its values."""

    def is_packed(self, holder: Tensor | nn.Module) -> bool:
        """Whether this weight, or this layer's, holds the format's bytes."""

    def footprint(self, shape: torch.Size, settings: Mapping[str, object]) -> tuple[float, float]:
        """The bytes of a packed weight of this shape, and of its scales."""

    def read(self, request: Request) -> nn.Parameter | None:
        """The sharded parameter that replaces the empty one. It may be asked for early, and then not be used.

        With None, transformers loads it whole and it is cut afterwards.
        """

    def open(self, names: Sequence[str], stored: Mapping[str, Any], settings: Mapping[str, Any]) -> Opened | None:
        """For merging. None unless these tensors, by suffix, are a packed layer's. `names` are its paths."""
        return None

    def shape(self, weight: Tensor) -> torch.Size | None:
        """That of the decoded weight, where transformers does not check it against the layer."""
        return None

    def scales(self, holder: Tensor | nn.Module) -> Scales | None:
        """The one other tensor of this weight or layer that is large enough to shard."""
        return None

    def prepare(self, layer: nn.Module, plain_weight: bool) -> None:
        """Ready a layer for a weight whose data comes and goes, or is replaced by a plain tensor."""
        return None

    def as_weight(self, layer: nn.Module, plain: nn.Parameter) -> nn.Parameter:
        """A plain weight as the parameter that the layer would otherwise make of it in every forward pass."""
        return plain

    def change_kept(self, layer: nn.Module, update: Tensor) -> Tensor:
        """How the layer's (out, in) matrix would change if peft added `update` to it, and quantized it again."""
        return torch.zeros_like(update)

    def entries(self, layer: nn.Module, scales: Tensor | None) -> dict[str, Tensor]:
        """What a checkpoint needs beside the layer's weight, by suffix, given its whole scales."""
        return {}

    def restore(self, layer: nn.Module, entries: Mapping[str, Tensor]) -> None:
        """The reverse of `entries`."""
        return None


known_formats: list[Format] = []
"""`quantshard.formats` fills it."""


def format_for(settings: Mapping[str, object]) -> Format | None:
    return next((each for each in known_formats if each.handles(settings)), None)


def format_of(holder: Tensor | nn.Module | None) -> Format | None:
    """That of a packed weight, or of a layer that has one."""
    return None if holder is None else next((each for each in known_formats if each.is_packed(holder)), None)


def owner_of(parameter: Tensor) -> Format | None:
    return next((each for each in known_formats if each.owns(parameter)), None)


def is_packed(holder: Tensor | nn.Module | None) -> bool:
    return format_of(holder) is not None


def has_packed(model: nn.Module) -> bool:
    return any(map(is_packed, model.parameters()))


def format_names() -> str:
    *others, last = (each.name for each in known_formats)
    return f"{', '.join(others)} and {last}"
