"""Scales that an engine shards, gathers and releases like a parameter, though their format keeps them elsewhere."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantshard.distributed import as_bytes
from quantshard.errors import UnsupportedSetupError
from quantshard.patching.patcher import mix_in


class ScaleBuffer(torch.nn.Module):
    """Holds scales as raw words, in whichever dtype lets them travel in one collective with their weight."""

    def __init__(self, words: Tensor, like: Tensor) -> None:
        super().__init__()
        self.words = torch.nn.Parameter(words, requires_grad=False)
        self.shape, self.dtype = like.shape, like.dtype
        self.size = like.numel() * like.dtype.itemsize
        self.store: Callable[[Tensor, Tensor], None] | None = None
        """How the engine replaces `words`, if it can."""

    def decode(self, words: Tensor) -> Tensor:
        """The scales in `words`; empty if those are not whole, like a partitioned weight."""
        size = self.size
        if hasattr(words, "placements") or (length := words.nbytes) < size or words.untyped_storage().nbytes() < size:
            return torch.empty(0, dtype=self.dtype, device=words.device)
        if length == size and words.ndim == len(self.shape) == 1 and not words.storage_offset():
            return words.view(self.dtype)  # The usual case, three times a step for each weight.
        data = as_bytes(words)[:size]
        return (data.clone() if data.storage_offset() % 4 else data).view(self.dtype).view(self.shape)

    def assign(self, scales: Tensor) -> None:
        present = self.decode(self.words)
        if not scales.numel() or present.equal(scales.to(present.device)):
            return  # A move between devices: the engine decides where they are.
        if self.store is None:
            raise UnsupportedSetupError("Scales cannot be replaced once FSDP has them. Do that before `prepare`.")
        self.store(self.words, scales)

    def _load_from_state_dict(self, *args: object, **kwargs: object) -> None:
        """Checkpoints have upstream's keys only."""


@dataclass(frozen=True)
class Scales:
    """Where a format keeps a weight's scales: the attribute `name` of `owner`."""

    owner: object
    name: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.owner, self.name)

    @property
    def in_engine(self) -> ScaleBuffer | None:
        return vars(self.owner).get("_scale_words")

    @property
    def stored(self) -> Tensor:
        return self.in_engine.words if self.in_engine else self.tensor

    def decode(self, whole: Tensor) -> Tensor:
        """The scales, given all of `stored`."""
        return self.in_engine.decode(whole) if self.in_engine else whole

    def move_to(self, words: Tensor) -> ScaleBuffer:
        """From now on the attribute reads `words`, which an engine is about to take."""
        module = vars(self.owner)["_scale_words"] = ScaleBuffer(words, vars(self.owner).pop(self.name))
        mix_in(self.owner, _reading_words(self.name))
        return module


@functools.cache
def _reading_words(name: str) -> type:
    def deepcopy(owner: Any, memo: dict[int, object]) -> object:
        twin: object = object.__new__(type(owner).__bases__[-1])
        attributes = {key: value for key, value in vars(owner).items() if key != "_scale_words"}
        vars(twin).update(copy.deepcopy(attributes, memo), **{name: getattr(owner, name).clone()})
        return twin

    attribute = property(
        lambda owner: owner._scale_words.decode(owner._scale_words.words),
        lambda owner, scales: owner._scale_words.assign(scales),
    )
    return type("ReadingWords", (), {name: attribute, "__deepcopy__": deepcopy})
