"""Builds this rank's shards from only the bytes of the checkpoint that they need."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quantshard import ranges
from quantshard.checkpoint.pipeline import Pipeline
from quantshard.checkpoint.stored_tensor import StoredTensor
from quantshard.distributed import Placement, Shard, all_gather, as_bytes

Quantize = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Quantizes whole blocks of flat values. Returns their packed bytes, and one float32 scale for each block."""


class Reader:
    """Returns shards at once, and fills them in the background. `finish` waits for their values."""

    def __init__(self, device: torch.device) -> None:
        self.pipeline = Pipeline(device)
        self._to_gather: dict[Shard, Callable[[Tensor], None]] = {}

    def copy(self, source: StoredTensor, dtype: torch.dtype, placement: Placement) -> Shard:
        """This rank's shard of `source`, cast to `dtype`."""
        shard = placement.empty_shard(source.shape, dtype)
        length = self.pipeline.piece_bytes // source.dtype.itemsize
        for piece in ranges.aligned_pieces(shard.span, length, source.grain):
            self.pipeline.submit(source, piece, shard.local[ranges.within(piece, shard.span.start)].copy_)
        return shard

    def quantize(self, source: StoredTensor, weight: Shard, block: int, block_bytes: int, run: Quantize) -> Shard:
        """Fill the shard `weight` by quantizing `source`, and return this rank's shard of the scales.

        Each `block` of values becomes `block_bytes` bytes, so only the blocks that cover the two shards are read.
        """
        scales = Placement(weight.group).empty_shard((ranges.ceil_div(source.numel, block),), torch.float32)
        own_bytes = ranges.scaled(weight.span, weight.local.element_size())
        own_bytes = ranges.overlap(own_bytes, range(scales.shape.numel() * block_bytes))  # Other parts may follow.
        own_data, own_scales = as_bytes(weight.local), scales.span

        def keep(blocks: range, values: Tensor) -> None:
            data, block_scales = run(values)
            _copy_overlap(own_data, own_bytes, data.view(-1).view(torch.uint8), ranges.scaled(blocks, block_bytes))
            _copy_overlap(scales.local, own_scales, block_scales, blocks)

        wanted = ranges.blocks_to_quantize(own_bytes, block_bytes, own_scales)
        length = self.pipeline.piece_bytes // (block * source.dtype.itemsize)
        for blocks in ranges.aligned_pieces(wanted, length, max(1, source.grain // block)):
            values = ranges.overlap(ranges.scaled(blocks, block), range(source.numel))
            self.pipeline.submit(source, values, functools.partial(keep, blocks))
        return scales

    def when_gathered(self, shard: Shard, consume: Callable[[Tensor], None]) -> None:
        """Have `finish` all-gather this shard, in a bucket with others, and pass the full tensor to `consume`."""
        self._to_gather[shard] = consume

    def finish(self) -> None:
        self.pipeline.drain()
        self.pipeline.close()
        wanted, self._to_gather = self._to_gather, {}
        for consume, full in zip(wanted.values(), all_gather(wanted, "exchange scales"), strict=True):
            consume(full)


class Request(NamedTuple):
    """One weight for a format to read."""

    reader: Reader
    placement: Placement
    layer: nn.Module
    empty: nn.Parameter
    """The model's parameter on the meta device."""
    stored: Mapping[str, StoredTensor]
    """The weight's tensors in the checkpoint, by suffix."""
    dtype: torch.dtype


def _copy_overlap(target: Tensor, target_span: range, source: Tensor, source_span: range) -> None:
    """Copy the indices that two flat tensors have in common, where each covers its `span` of a larger one."""
    if common := ranges.overlap(target_span, source_span):
        target[ranges.within(common, target_span.start)].copy_(source[ranges.within(common, source_span.start)])
