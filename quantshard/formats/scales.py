"""Lets an engine shard, gather and free a weight's scales like a parameter, wherever their library keeps them."""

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
    """Holds the bytes of scales as a parameter, `words`, in a dtype that lets them be gathered with their weight."""

    def __init__(self, words: Tensor, like: Tensor) -> None:
        super().__init__()
        self.words = torch.nn.Parameter(words, requires_grad=False)
        self.shape, self.dtype = like.shape, like.dtype
        self.size = like.numel() * like.dtype.itemsize
        self.store: Callable[[Tensor, Tensor], None] | None = None
        """The engine's function to replace the values of `words`, if it has one."""

    def decode(self, words: Tensor) -> Tensor:
        """`words` in the scales' own dtype and shape. Empty while they are sharded, like a ZeRO-3 parameter."""
        size = self.size
        if hasattr(words, "placements") or (length := words.nbytes) < size or words.untyped_storage().nbytes() < size:
            return torch.empty(0, dtype=self.dtype, device=words.device)
        if length == size and words.ndim == len(self.shape) == 1 and not words.storage_offset():
            return words.view(self.dtype)  # The usual case, three times a step for each weight.
        data = as_bytes(words)[:size]
        return (data.clone() if data.storage_offset() % 4 else data).view(self.dtype).view(self.shape)

    def assign(self, scales: Tensor) -> None:
        """Handle the library's assignment of new scales."""
        present = self.decode(self.words)
        if not scales.numel() or present.equal(scales.to(present.device)):
            return  # A move between devices: the engine decides where they are.
        if self.store is None:
            raise UnsupportedSetupError("Scales cannot be replaced once FSDP has them. Do that before `prepare`.")
        self.store(self.words, scales)

    def _load_from_state_dict(self, *args: object, **kwargs: object) -> None:
        """Load nothing: checkpoints have only the library's own keys."""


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
        """The buffer that holds them, once an engine has taken them."""
        return vars(self.owner).get("_scale_words")

    @property
    def stored(self) -> Tensor:
        """The tensor to gather in order to read them."""
        return self.in_engine.words if self.in_engine else self.tensor

    def decode(self, full: Tensor) -> Tensor:
        """The scales, given the gathered `stored`."""
        return self.in_engine.decode(full) if self.in_engine else full

    def move_to(self, words: Tensor) -> ScaleBuffer:
        """Move the scales into a buffer of `words`, for an engine. From now on the attribute reads that buffer."""
        module = vars(self.owner)["_scale_words"] = ScaleBuffer(words, vars(self.owner).pop(self.name))
        mix_in(self.owner, _reading_buffer(self.name))
        return module


@functools.cache
def _reading_buffer(name: str) -> type:
    """A mixin whose attribute `name` reads the owner's `ScaleBuffer`. A deep copy gets plain scales again."""

    def deepcopy(owner: Any, memo: dict[int, object]) -> object:
        twin: object = object.__new__(type(owner).__bases__[-1])
        attributes = {key: value for key, value in vars(owner).items() if key != "_scale_words"}
        vars(twin).update(copy.deepcopy(attributes, memo), **{name: getattr(owner, name).clone()})
        return twin

    attribute = property(
        lambda owner: owner._scale_words.decode(owner._scale_words.words),
        lambda owner, scales: owner._scale_words.assign(scales),
    )
    return type("ReadingBuffer", (), {name: attribute, "__deepcopy__": deepcopy})
