"""What TRL's loss allocates. It multiplies by the head one tile at a time, so the logits never exist in full."""

from typing import Any

import torch
from torch import Tensor

_TILE_TOKENS, _TILE_WORDS = 4096, 32768


def _tile(rows: Tensor) -> Tensor:
    return rows.new_empty(min(len(rows), _TILE_TOKENS), _TILE_WORDS)


class _TiledLoss(torch.autograd.Function):
    """Keeps its input, and sums that input's gradient in float32."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        _logits = _tile(rows)
        return rows.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (rows,) = ctx.saved_tensors
        total, _logits = torch.empty_like(rows, dtype=torch.float32), _tile(rows)
        return total.to(rows.dtype)


def of(hidden: Tensor) -> Tensor:
    """A loss for the final hidden states, of shape (batch, length, hidden size). TRL copies those with a label."""
    return _TiledLoss.apply(hidden.flatten(0, 1).clone())
