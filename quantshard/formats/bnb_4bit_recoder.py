"""The `Recoder` of bitsandbytes' NF4 and FP4, whose blocks run on from one row into the next."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from quantshard import ranges
from quantshard.distributed import as_bytes
from quantshard.formats import grids
from quantshard.formats.bnb_4bit_decoder import block_scales
from quantshard.formats.recoder import Overflow, Recoder, nonzero_scales

_SCALES, _NESTED_SCALES = "weight.absmax", "weight.nested_absmax"


class Recoder4Bit(Recoder):
    """`state` is the `QuantState` of the `tensors`, on the CPU."""

    def __init__(self, state: Any, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(tensors)
        self._state, self._width, self.grid = state, state.shape[1], grids.table(tuple(state.code.tolist()))
        together = state.blocksize * (state.state2.blocksize if state.nested else 1)
        self.row_step = together // math.gcd(together, self._width)

    def _unpack(self, rows: range, device: torch.device) -> Tensor:
        values = ranges.scaled(rows, self._width)
        pairs = as_bytes(self._original["weight"])[ranges.within(ranges.covering(values, 2), 0)].to(device).int()
        return torch.stack([pairs >> 4, pairs & 15], 1).view(-1)[: len(values)].view(len(rows), -1)

    def _pack(self, codes: Tensor) -> Tensor:
        pairs = torch.nn.functional.pad(codes.reshape(-1), (0, codes.numel() % 2)).view(-1, 2)
        return (pairs[:, 0] << 4 | pairs[:, 1]).to(torch.uint8)

    def _block_scales(self, tensors: Mapping[str, Tensor], blocks: range) -> Tensor:
        state = SimpleNamespace(**vars(self._state))
        if state.nested:
            state.state2 = SimpleNamespace(**vars(state.state2) | {"absmax": tensors[_NESTED_SCALES].cpu()})
        return nonzero_scales(block_scales(state, tensors[_SCALES].cpu(), blocks))

    def _scales_and_zeros(
        self, tensors: Mapping[str, Tensor], rows: range, device: torch.device
    ) -> tuple[Tensor, float]:
        values, size = ranges.scaled(rows, self._width), self._state.blocksize
        scales = self._block_scales(tensors, ranges.covering(values, size)).to(device)
        return scales[:, None].expand(-1, size).reshape(-1)[: len(values)].view(len(rows), -1), 0.0

    def _block_of(self, row: Tensor, column: Tensor) -> Tensor:
        return (row * self._width + column) // self._state.blocksize

    def _grow(self, overflow: Overflow) -> None:
        state, stored, (blocks, lowest, highest) = self._state, self._writable(_SCALES), overflow
        size = state.state2.blocksize if state.nested else 1
        span = ranges.overlap(
            ranges.widened(range(int(blocks.min()), int(blocks.max()) + 1), size), range(len(stored))
        )
        scales, own = self._block_scales(self.tensors, span), blocks - span.start
        scales[own] = (scales[own] * torch.maximum(highest, -lowest)).abs()
        if not state.nested:
            stored[blocks] = scales[own]
            return
        # A scale is itself a code. Where that has no room, the nested scale grows, and all of its codes change.
        nested, owners = self._writable(_NESTED_SCALES), torch.arange(span.start, span.stop) // size
        before = nested[owners]
        nested.scatter_reduce_(0, blocks // size, scales[own] - state.offset, "amax")
        is_changed = (nested[owners] != before).index_fill_(0, own, True)
        codes = torch.searchsorted(state.state2.code, (scales - state.offset) / nonzero_scales(nested[owners]))
        stored[ranges.within(span, 0)][is_changed] = codes.clamp(max=255).to(torch.uint8)[is_changed]
