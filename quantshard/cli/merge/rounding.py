"""Rounds merged weights to the values that the output can store, and adds up what that costs.

A LoRA's update is smaller than half a step for most weights, so rounding to the nearest value drops it. Stochastic
rounding takes the step with a probability in proportion to the update, and so keeps it on average.
"""

import functools
import math
import threading
import zlib
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from quantshard.formats.grids import Grid, float_cell, small_floats

_LEVELS = 2**16
"""Thresholds have 16 bits, as many as bfloat16 drops from float32."""
_ODD_MULTIPLIER = -0x61C8864F
_TINY = 1e-30
_FEW_MOVES = 0.1
"""Above this share of codes that move, the update is not small beside a step, and favouring some would add noise."""


class Cost:
    """Sums over all rounded blocks, from any thread."""

    def __init__(self) -> None:
        self._sums, self._lock = numpy.zeros(4), threading.Lock()

    def add(self, weights: Tensor, update: Tensor, error: Tensor) -> None:
        """Count a block of `weights`, which should have changed by `update`, and did by `update + error`."""
        weights, update, error = (each.reshape(-1) for each in (weights, update, error))
        sums = torch.stack([weights @ weights, update @ update, update @ error, error @ error]).tolist()
        if not all(map(math.isfinite, sums)):
            raise FloatingPointError
        with self._lock:
            self._sums += sums

    def __str__(self) -> str:
        """The change is split into its projection on the update, and the rest, which is the noise."""
        weights, update, overlap, error = self._sums.tolist()
        noise = math.sqrt(max(0, error - overlap**2 / (update or 1)))
        of_weights = f"Rounding added noise of {noise / math.sqrt(weights or 1):.2%} of the weights"
        if not update:
            return f"The adapter changes none of the base's weights. {of_weights}."
        kept, times = max(0, 1 + overlap / update), noise / math.sqrt(update)
        return f"The weights keep {kept:.1%} of the update. {of_weights}, or {times:.2f} times the update."


@dataclass
class Block:
    """Some rows and columns of a changed matrix. All tensors are float32, and are not to be modified."""

    before: Tensor | None
    """None if the base has no such weight."""
    after: Tensor
    rows: range
    columns: range
    seed: str | None
    """Names the matrix, for its thresholds. None asks for the nearest values."""
    cost: Cost

    @functools.cached_property
    def update(self) -> Tensor:
        return torch.zeros_like(self.after) if self.before is None else self.after - self.before

    def count(self, error: Tensor) -> None:
        """Add to the cost that the block was written with this `error`."""
        self.cost.add(self.after, self.update, error)

    def to_dtype(self, dtype: torch.dtype) -> Tensor:
        """`after` in float32, bfloat16 or float16."""
        if self.seed is None or dtype.itemsize > 2:
            rounded = self.after.to(dtype)
        elif dtype == torch.bfloat16:  # It is the upper half of a float32.
            bits = self._thresholds().add_(self.after.view(torch.int32))
            rounded = bits.bitwise_right_shift_(16).to(torch.int16).view(dtype)
        else:
            lower, step = float_cell(self.after, 10, torch.finfo(dtype).smallest_normal)
            rounded = self.step_up(lower, step, (self.after - lower).div_(step)).to(dtype)
        self.count(rounded.to(torch.float32, copy=True).sub_(self.after))
        return rounded

    def to_grid(self, grid: Grid, positions: Tensor, scales: Tensor) -> Tensor:
        """The grid's value just below or just above each position. `scales` is what one unit is worth."""
        if self.seed is None:
            values = grid.nearest(positions)
        else:
            inside = positions.clamp(grid.low, grid.high)
            lower, step = grid.cell(inside)
            chances = (inside - lower).div_(step)
            if grid.bits <= 4:
                chances = _focused(chances, inside.sub_(positions).mul_(scales), step * scales, self.update)
            values = self.step_up(lower, step, chances)
        self.count((values - positions).mul_(scales))
        return values

    def step_up(self, lower: Tensor, step: Tensor, chances: Tensor) -> Tensor:
        """`lower + step` with these probabilities, and otherwise `lower`. Both `lower` and `chances` are modified."""
        return lower.addcmul_(chances.mul_(_LEVELS).sub_(0.5).gt_(self._thresholds()), step)

    def _thresholds(self) -> Tensor:
        """A random 16-bit number for each value, which depends only on the seed, its row and its column.

        Any two are independent, and that is all the mean and the variance of the noise depend on.
        """
        assert self.seed is not None
        by_row, by_column = (
            _random_words(zlib.crc32(self.seed.encode()), axis, span).to(self.after.device, non_blocking=True)
            for axis, span in enumerate((self.rows, self.columns))
        )
        mixed = (by_row[:, None] ^ by_column).mul_(_ODD_MULTIPLIER)
        return mixed.bitwise_right_shift_(16).bitwise_and_(_LEVELS - 1)


def sample_work(device: torch.device) -> None:
    """Run the operations of a merge on a small block."""
    weights = torch.ones(64, 64, device=device)
    block = Block(weights, weights @ weights, range(64), range(64), "", Cost())
    block.to_dtype(torch.bfloat16)
    block.to_grid(grid := small_floats(4), weights, weights)
    grid.codes(weights).nonzero().unique(return_inverse=True)


def _random_words(seed: int, axis: int, span: range) -> Tensor:
    """A span of an endless random sequence. NumPy keeps the raw output of this generator the same in all releases."""
    words = numpy.random.PCG64([seed, axis]).advance(span.start).random_raw(len(span))
    return torch.from_numpy(words.astype(numpy.int32))


def _focused(chances: Tensor, clipped: Tensor, steps: Tensor, update: Tensor) -> Tensor:
    """Other chances of stepping up, which keep as much of the update with less noise.

    A code that moves adds its step's square to the noise, and gains the step times the update. So the moves go to
    where the update is large and the step is small. Each row and each column still gets its own share of the update,
    because layers are far more sensitive to some of their inputs than to others.

    Args:
        chances: The probability of the value above each position.
        clipped: What the ends of the grid have cut off the update. Other codes make up for it.
        steps: The distance between the values below and above, in the weights' units. A scale may be negative.
    """
    worth = steps * update  # What a step up gains.
    start = chances.ceil().mul_(worth < 0)  # The chance of ending above, for a code that does not move.
    moves = (chances - start).abs_()
    usual = moves * worth.abs_()  # What each code gains on average, at the plain chances.
    wanted = clipped.mul_(update).abs_().add_(usual)
    totals = [wanted.sum(axis, keepdim=True) for axis in (0, 1)]
    # The first is as if the chances went with moves**3 / steps.
    gains = moves.pow_(3).mul_(update.abs()) if moves.mean() < _FEW_MOVES else usual.clone()
    for axis in (0, 1, 0, 1):
        gains.mul_(totals[axis] / gains.sum(axis, keepdim=True).clamp_(min=_TINY))
        torch.minimum(gains, worth, out=gains)
    # No chance is above 1. What that has cut off a row goes to its codes in the usual proportions.
    room, missing = torch.minimum(usual, worth - gains), totals[1] - gains.sum(1, keepdim=True)
    gains.addcmul_(room, missing.div_(room.sum(1, keepdim=True).clamp_(min=_TINY)).clamp_(0, 1))
    # A value without an update has only moved if its scale has, and keeps its plain chance.
    return gains.div_(worth).sub_(start).abs_().where(worth > _TINY, chances)
