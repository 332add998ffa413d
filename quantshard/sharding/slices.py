"""Builds deferred parameters from just the checkpoint bytes that this rank needs."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from quantshard.sharding import packed, ranges
from quantshard.sharding.checkpoint import StoredTensor
from quantshard.sharding.deferred import defer, new_deferred, share_in
from quantshard.sharding.pipeline import Pipeline
from quantshard.sharding.share import ShardGroup, Share, as_bytes, assemble

Quantize = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class SliceReader:
    """Parameters are returned at once and filled in the background; `finish` waits for their values."""

    def __init__(self, group: ShardGroup) -> None:
        self._group = group
        self.pipeline = Pipeline(group.device)
        self._to_compress: list[Any] = []
        self._codes: dict[str, torch.Tensor] = {}

    def copy(self, source: StoredTensor, dtype: torch.dtype, row: int | None = None) -> Share:
        share = self._group.empty_share(source.shape, dtype, row)
        for piece in ranges.pieces(share.span, self.pipeline.piece_bytes // source.dtype.itemsize):
            self.pipeline.submit(source, piece, share.local[ranges.within(piece, share.span.start)].copy_)
        return share

    def quantize_4bit(self, source: StoredTensor, dtype: torch.dtype, template: Any) -> torch.nn.Parameter:
        """`template` is the model's empty `Params4bit`, which holds the settings."""
        from bitsandbytes.functional import QuantState, get_4bit_type

        blocksize, quant_type, storage = template.blocksize, template.quant_type, template.quant_storage

        def quantize(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return torch.ops.bitsandbytes.quantize_4bit.default(values.to(dtype), blocksize, quant_type, torch.uint8)

        weight = self._group.empty_share((ranges.ceil_div(source.numel, 2) // storage.itemsize, 1), storage)
        scales = self._quantize(source, weight, blocksize, blocksize // 2, quantize)
        if quant_type not in self._codes:
            self._codes[quant_type] = get_4bit_type(quant_type, device=self._group.device)
        code = self._codes[quant_type].clone()  # safetensors refuses to save shared tensors
        state = QuantState(new_deferred(scales), torch.Size(source.shape), code, blocksize, quant_type, dtype)
        if template.compress_statistics:
            self._to_compress.append(state)
        return params_4bit(weight, state, template.compress_statistics, template.module)

    def quantize_8bit(self, source: StoredTensor, dtype: torch.dtype) -> torch.nn.Parameter:
        from bitsandbytes.functional import int8_vectorwise_quant

        row = source.shape[1]

        def quantize(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return int8_vectorwise_quant(values.to(dtype).to(torch.float16).view(-1, row))[:2]

        weight = self._group.empty_share(source.shape, torch.int8)
        return params_8bit(weight, new_deferred(self._quantize(source, weight, row, row, quantize)))

    def _quantize(self, source: StoredTensor, weight: Share, block: int, block_bytes: int, run: Quantize) -> Share:
        scales = self._group.empty_share((ranges.ceil_div(source.numel, block),), torch.float32)
        own_bytes = ranges.scaled(weight.span, weight.local.element_size())
        own_data, own_scales = as_bytes(weight.local), scales.span

        def keep(blocks: range, values: torch.Tensor) -> None:
            data, absmax = run(values)
            _copy_overlap(own_data, own_bytes, data.view(-1).view(torch.uint8), ranges.scaled(blocks, block_bytes))
            _copy_overlap(scales.local, own_scales, absmax, blocks)

        blocks_per_piece = max(1, self.pipeline.piece_bytes // (block * source.dtype.itemsize))
        for blocks in ranges.pieces(ranges.blocks_to_quantize(own_bytes, block_bytes, own_scales), blocks_per_piece):
            values = ranges.overlap(ranges.scaled(blocks, block), range(source.numel))
            self.pipeline.submit(source, values, functools.partial(keep, blocks))
        return scales

    def finish(self) -> None:
        """Double quantization subtracts the mean of all of a weight's scales, so it takes an exchange."""
        from bitsandbytes.functional import quantize_blockwise

        self.pipeline.drain()
        self.close()
        shares = (share for state in self._to_compress if (share := share_in(state.absmax)))
        for state, absmax in zip(self._to_compress, assemble(shares, "exchange scales"), strict=True):
            state.offset, state.nested = absmax.mean(), True
            state.absmax, state.state2 = quantize_blockwise(absmax - state.offset, blocksize=256)
            packed.defer_scales(state, self._group)

    def close(self) -> None:
        self.pipeline.close()


def params_4bit(weight: Share, state: Any, nested: bool, module: torch.nn.Module | None) -> torch.nn.Parameter:
    from bitsandbytes.nn import Params4bit

    parameter = Params4bit(
        quant_state=state,
        blocksize=state.blocksize,
        compress_statistics=nested,
        quant_type=state.quant_type,
        quant_storage=weight.local.dtype,
        module=module,
        bnb_quantized=True,
    )
    if module is not None:
        module.quant_state = state
    return defer(parameter, weight)


def params_8bit(weight: Share, row_scales: torch.Tensor) -> torch.nn.Parameter:
    from bitsandbytes.nn import Int8Params

    return defer(Int8Params(requires_grad=False, SCB=row_scales), weight)


def _copy_overlap(target: torch.Tensor, target_span: range, source: torch.Tensor, source_span: range) -> None:
    if common := ranges.overlap(target_span, source_span):
        target[ranges.within(common, target_span.start)].copy_(source[ranges.within(common, source_span.start)])
