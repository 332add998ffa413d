"""4-bit scales that an engine shards, gathers and releases like any parameter."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from quantshard.sharding.share import as_bytes


class Scales(torch.nn.Module):
    """Holds a weight's `absmax` as raw words, in whichever dtype lets it travel in one collective with the weight."""

    def __init__(self, words: torch.Tensor, count: int, scale_dtype: torch.dtype) -> None:
        super().__init__()
        self.words = torch.nn.Parameter(words, requires_grad=False)
        self.count = count
        self.scale_dtype = scale_dtype
        self.when_empty: Callable[[torch.Tensor], torch.Tensor] | None = None

    def decode(self, words: torch.Tensor) -> torch.Tensor:
        """The scales in `words`; empty if those are not whole, like a partitioned weight."""
        size = self.count * self.scale_dtype.itemsize
        if hasattr(words, "placements") or min(words.nbytes, words.untyped_storage().nbytes()) < size:
            return torch.empty(0, dtype=self.scale_dtype, device=words.device)
        data = as_bytes(words)[:size]
        return (data.clone() if data.storage_offset() % 4 else data).view(self.scale_dtype)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Checkpoints have upstream's keys only."""


def scales_in(state: Any) -> Scales | None:
    return getattr(state, "__dict__", {}).get("scales")


def attach(state: Any, words: torch.Tensor) -> Scales:
    """From now on, `state.absmax` reads `words`. The state changes in place, as layer and weight both refer to it."""
    absmax = vars(state).pop("absmax")
    state.scales = Scales(words, absmax.numel(), absmax.dtype)
    state.__class__ = _sharded_class(state.__class__)
    return state.scales


def detach(state: Any, absmax: torch.Tensor) -> None:
    del state.scales
    state.__class__ = type(state).__base__
    state.absmax = absmax


def _read(state: Any) -> torch.Tensor:
    scales = state.scales
    absmax = scales.decode(scales.words)
    return scales.when_empty(absmax) if scales.when_empty and not absmax.numel() else absmax


def _move(state: Any, device: Any) -> None:
    """The engine places the scales; only the small tables move here."""
    state.code = state.code.to(device)
    if state.nested:
        state.offset = state.offset.to(device)
        state.state2.to(device)


def _deepcopy(state: Any, memo: dict[int, Any]) -> Any:
    twin = object.__new__(type(state))
    vars(twin).update(copy.deepcopy({**vars(state), "scales": None}, memo))
    detach(twin, state.absmax.clone())
    return twin


@functools.cache
def _sharded_class(base: type) -> type:
    return type("ShardedQuantState", (base,), {"absmax": property(_read), "to": _move, "__deepcopy__": _deepcopy})
