"""Dequantizes bitsandbytes' 4-bit weights, whole or in part: with our kernel on a GPU, or else with its own."""

import functools
import importlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantshard import ranges
from quantshard.distributed import full_tensor
from quantshard.formats.base import Selection
from quantshard.formats.kernels import has_triton
from quantshard.formats.packing import padded
from quantshard.formats.scales import Scales

_kernel = functools.cache(lambda: importlib.import_module("quantshard.formats.kernels.bnb_4bit"))


class Decoder4Bit(NamedTuple):
    """The `Decoder` of a linear layer's weight or a stack of experts. `state` is its `QuantState`."""

    state: Any
    shape: tuple[int, ...]
    nbytes: int
    dtype: torch.dtype | None
    selected: range | None = None
    """If set, the data has only these flat values, followed by their scales."""

    def dequantize(self, data: Tensor, dtype: torch.dtype, experts: Sequence[int | None] | None = None) -> Tensor:
        *_, rows, columns = self.shape
        state, origin = (
            (self._state_of(self.selected, data), self.selected.start) if self.selected else (self.state, 0)
        )
        values = data.new_empty(self.shape if experts is None else (len(experts), rows, columns), dtype=dtype)
        if experts is None:
            decode_into(values, state, data, -origin, self.dtype or dtype)
        for place, run in ranges.consecutive(experts) if experts else ():
            start = run.start * rows * columns - origin
            decode_into(values[place : place + len(run)], state, data, start, self.dtype or dtype)
        return values

    def select(self, experts: range) -> Selection:
        """The codes and scales of the blocks that these experts touch, and a decoder for them."""
        state, size = self.state, self.shape[1] * self.shape[2]
        step = state.blocksize * (state.state2.blocksize if state.nested else 1)
        values = ranges.overlap(ranges.widened(ranges.scaled(experts, size), step), range(self.shape[0] * size))
        scales = ranges.scaled(ranges.covering(values, state.blocksize), self._scale_dtype.itemsize)
        return Selection(self._replace(selected=values), [_codes_of(values)], Scales(state, "absmax"), scales)

    @property
    def _scale_dtype(self) -> torch.dtype:
        return torch.uint8 if self.state.nested else torch.float32

    def _state_of(self, values: range, data: Tensor) -> SimpleNamespace:
        """What stands for the `QuantState` of a weight that has only these values."""
        own = SimpleNamespace(**vars(self.state))
        own.shape, own.absmax = torch.Size([len(values)]), data[len(_codes_of(values)) :].view(self._scale_dtype)
        if own.nested:
            own.state2 = SimpleNamespace(**vars(own.state2))
            own.state2.absmax = own.state2.absmax[values.start // (own.blocksize * own.state2.blocksize) :]
        return own


def _codes_of(values: range) -> range:
    """The bytes with the codes of these flat values, which begin at a block."""
    return padded(values.start // 2, ranges.ceil_div(len(values), 2))


def decode_into(values: Tensor, state: Any, data: Tensor, start: int, rounding: torch.dtype) -> None:
    """Fill `values` with a weight's flat values from the index `start` on, rounded to `rounding` on the way.

    `data` has all of the weight's bytes.
    """
    stored = full_tensor(state.absmax)
    if stored.numel() * state.blocksize < start + values.numel():
        raise RuntimeError("A 4-bit weight was used while its engine had not gathered its scales.")
    if has_triton(data.device) and _kernel().can_decode(values, data, stored, start):
        target = values if values.dtype is rounding else torch.empty_like(values, dtype=rounding)
        _kernel().decode_into(target, state, data, stored, start)
        if target is not values:
            values.copy_(target)
    else:
        decode_with_library(values, state, data, stored, start, rounding)


def decode_with_library(
    values: Tensor, state: Any, data: Tensor, stored: Tensor, start: int, rounding: torch.dtype
) -> None:
    """`decode_into` by bitsandbytes' own kernel, on the device of `values`. `stored` has all of the scales."""
    dequantize, wanted = torch.ops.bitsandbytes.dequantize_4bit, range(start, start + values.numel())
    blocks = ranges.overlap(ranges.widened(wanted, state.blocksize), range(state.shape.numel()))
    codes = data[blocks.start // 2 : ranges.ceil_div(blocks.stop, 2)].view(-1, 1).to(values.device)
    scales = block_scales(state, stored, ranges.covering(blocks, state.blocksize)).to(values.device)
    # With AVX-512 the CPU kernel takes wrong scales for rows that end inside a block, so it gets a single row.
    shape = values.shape if data.is_cuda and blocks == wanted else (1, len(blocks))
    arguments = codes, scales, state.blocksize, state.quant_type, shape, rounding
    if data.is_cuda and blocks == wanted and values.dtype == rounding:
        dequantize.out(*arguments, out=values)
    else:
        values.view(-1).copy_(dequantize.default(*arguments).view(-1)[ranges.within(wanted, blocks.start)])


def block_scales(state: Any, stored: Tensor, blocks: range) -> Tensor:
    """The float32 scales of these blocks, with double quantization undone. `stored` has those of all blocks."""
    if not state.nested:
        return stored[ranges.within(blocks, 0)]
    nested, covering = state.state2, ranges.widened(blocks, state.state2.blocksize)
    own = nested.absmax[covering.start // nested.blocksize : covering.stop // nested.blocksize]
    arguments = stored[ranges.within(covering, 0)], own, nested.code.to(own.device), nested.blocksize, nested.dtype
    scales = torch.ops.bitsandbytes.dequantize_blockwise.default(*arguments)
    return scales[ranges.within(blocks, covering.start)].add_(state.offset).float()
