"""Makes shares from just the checkpoint bytes that this rank needs."""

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
"""From whole blocks of flat values to their packed bytes, and one float32 scale for each block."""


class Reader:
    """Shares are returned at once and filled in the background; `finish` waits for their values."""

    def __init__(self, device: torch.device) -> None:
        self.pipeline = Pipeline(device)
        self._wanted_whole: dict[Shard, Callable[[Tensor], None]] = {}

    def copy(self, source: StoredTensor, dtype: torch.dtype, placement: Placement) -> Shard:
        shard = placement.empty_shard(source.shape, dtype)
        length = self.pipeline.piece_bytes // source.dtype.itemsize
        for piece in ranges.aligned_pieces(shard.span, length, source.grain):
            self.pipeline.submit(source, piece, shard.local[ranges.within(piece, shard.span.start)].copy_)
        return shard

    def quantize(self, source: StoredTensor, weight: Shard, block: int, block_bytes: int, run: Quantize) -> Shard:
        """Fill `weight`, in which `block` values take `block_bytes`, and return the share of its scales."""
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

    def when_whole(self, shard: Shard, consume: Callable[[Tensor], None]) -> None:
        """Have `finish` gather this share, in a bucket with others, and pass the whole tensor to `consume`."""
        self._wanted_whole[shard] = consume

    def finish(self) -> None:
        self.pipeline.drain()
        self.pipeline.close()
        wanted, self._wanted_whole = self._wanted_whole, {}
        for consume, whole in zip(wanted.values(), all_gather(wanted, "exchange scales"), strict=True):
            consume(whole)


class Request(NamedTuple):
    """One weight for a format to read."""

    reader: Reader
    placement: Placement
    layer: nn.Module
    empty: nn.Parameter
    stored: Mapping[str, StoredTensor]
    """The checkpoint's `weight`, and whichever of the format's suffixes it has."""
    dtype: torch.dtype


def _copy_overlap(target: Tensor, target_span: range, source: Tensor, source_span: range) -> None:
    if common := ranges.overlap(target_span, source_span):
        target[ranges.within(common, target_span.start)].copy_(source[ranges.within(common, source_span.start)])
