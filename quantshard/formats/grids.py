"""Grids: the values that a format's codes stand for, before any scale. A position is a real number on that axis."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor


class Grid(ABC):
    bits: int
    low: float
    high: float

    @abstractmethod
    def cell(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """For float32 positions from `low` to `high`: the value at or below each, and the step to the next one."""

    @abstractmethod
    def values(self, codes: Tensor) -> Tensor:
        """The float32 value of each code."""

    @abstractmethod
    def codes(self, values: Tensor) -> Tensor:
        """The int32 code of each value. The inverse of `values`."""

    def nearest(self, positions: Tensor) -> Tensor:
        positions = positions.clamp(self.low, self.high)
        lower, step = self.cell(positions)
        return lower.addcmul_(positions.sub_(lower).div_(step).round_(), step)

    @functools.cached_property
    def reach(self) -> tuple[float, float]:
        """The positions half a step beyond either end. Up to there, the end is as near as rounding ever gets."""
        steps = self.cell(torch.tensor([self.low, self.high]) * (1 - 2**-10))[1].tolist()
        return self.low - steps[0] / 2, self.high + steps[1] / 2


class Integers(Grid):
    def __init__(self, bits: int, is_signed: bool) -> None:
        self.bits, self.low = bits, -(2 ** (bits - 1)) if is_signed else 0
        self.high = self.low + 2**bits - 1

    def cell(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return positions.floor(), positions.new_ones(()).expand_as(positions)

    def values(self, codes: Tensor) -> Tensor:
        return codes.float()

    def codes(self, values: Tensor) -> Tensor:
        return values.int()


def float_cell(positions: Tensor, mantissa_bits: int, smallest_normal: float) -> tuple[Tensor, Tensor]:
    """`Grid.cell` for a floating-point type. At a negative power of two, the step is the one away from zero."""
    power = (positions.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = power.clamp_(min=smallest_normal).mul_(2.0**-mantissa_bits)
    return (positions / step).floor_().mul_(step), step


class E4m3(Grid):
    """FP8. Its codes are the bytes of `torch.float8_e4m3fn`."""

    bits, low, high = 8, -448.0, 448.0

    def cell(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return float_cell(positions, 3, 2**-6)

    def values(self, codes: Tensor) -> Tensor:
        return (codes if codes.itemsize == 1 else codes.to(torch.uint8)).view(torch.float8_e4m3fn).float()

    def codes(self, values: Tensor) -> Tensor:
        return values.to(torch.float8_e4m3fn).view(torch.uint8).int()


class Table(Grid):
    """Any few values, listed by code, such as NF4's."""

    _CELLS = 2**12
    """The axis is cut into this many equal parts, none of which has two values. A lookup then replaces a search."""

    def __init__(self, values: Sequence[float]) -> None:
        self._by_code = torch.tensor(values, dtype=torch.float32, device="cpu")
        self.bits, self.low, self.high = (len(values) - 1).bit_length(), min(values), max(values)
        self._on = functools.cache(lambda name, device: self._table(name).to(device))

    def _table(self, name: str) -> Tensor:
        if name == "by_code":  # All that decoding needs.
            return self._by_code
        ordered = self._by_code.unique()
        parts = torch.arange(self._CELLS + 1, dtype=torch.int32, device="cpu")
        next_ones = torch.searchsorted(self._part(ordered), parts)  # The first value in each part or after it.
        return {
            "ordered": ordered,
            "steps": torch.cat([ordered.diff(), ordered.diff()[-1:]]),
            "next": next_ones.clamp(max=len(ordered) - 1).int(),
            "codes": (ordered[:, None] == self._by_code).int().argmax(1).int(),
        }[name]

    def _part(self, positions: Tensor) -> Tensor:
        return (positions - self.low).mul_(self._CELLS / (self.high - self.low)).int().clamp_(0, self._CELLS)

    def _look_up(self, name: str, indices: Tensor) -> Tensor:
        return self._on(name, indices.device).index_select(0, indices.reshape(-1)).view(indices.shape)

    def cell(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        index = self._look_up("next", self._part(positions))
        index -= (self._look_up("ordered", index) > positions).int()
        return self._look_up("ordered", index), self._look_up("steps", index)

    def values(self, codes: Tensor) -> Tensor:
        return self._look_up("by_code", codes)

    def codes(self, values: Tensor) -> Tensor:
        """A value may be off by a rounding error."""
        part = self._part(values).sub_(1).clamp_(min=0)
        return self._look_up("codes", self._look_up("next", part))


class SmallFloats(Table):
    """Codes with a sign, two bits of exponent, and the rest as mantissa: e2m1 or e2m3."""

    def __init__(self, bits: int) -> None:
        steps = 2 ** (bits - 3)
        sizes = [(at / steps + bool(power)) * 2.0 ** max(power - 1, 0) for power in range(4) for at in range(steps)]
        super().__init__([*sizes, *(-each for each in sizes)])

    def cell(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return float_cell(positions, self.bits - 3, 1.0)


E4M3 = E4m3()
small_floats = functools.cache(SmallFloats)
table = functools.cache(Table)
