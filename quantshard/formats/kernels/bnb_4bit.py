"""A Triton kernel that dequantizes bitsandbytes' NF4 and FP4 to the same bits as its CUDA kernels.

Each thread takes runs of eight values, whose codes are one 32-bit word. It undoes double quantization as it goes.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantshard.formats.kernels.casts import store
from quantshard.formats.kernels.launcher import Launcher
from quantshard.ranges import ceil_div

RUN = 8
_TILE_RUNS = 256
"""Two for each thread of four warps, which was the fastest of ten tilings on an H200."""


def can_decode(values: Tensor, data: Tensor, scales: Tensor, start: int) -> bool:
    """Whether the values are whole runs, and the tensors lie as the kernel reads them."""
    count = values.numel()
    is_whole = not (start % RUN or count % RUN or data.data_ptr() % 4) and 0 < count < 2**33 - start
    return is_whole and scales.dtype in (torch.float32, torch.uint8) and scales.get_device() == data.get_device()


def decode_into(values: Tensor, state: Any, data: Tensor, scales: Tensor, start: int) -> None:
    """Fill contiguous `values` with a weight's flat values from `start` on.

    Args:
        state: The weight's `QuantState`.
        data: All of the weight's codes.
        scales: All of its scales, as stored.
    """
    device, runs = data.device, values.numel() // RUN
    table = _table(state.quant_type, state.blocksize, device)
    if state.nested:
        nested = state.state2
        tables = [each.to(device, torch.float32) for each in (nested.absmax, nested.code, state.offset)]
    else:
        tables = [table] * 3  # They are not read.
    launch = launcher(state.blocksize, nested.blocksize if state.nested else 0)
    launch((ceil_div(runs, _TILE_RUNS), 1, 1), (values, data, scales, table, *tables), (start // RUN, runs))


@functools.cache
def launcher(block: int, nested_block: int) -> Launcher:
    """The kernel for blocks of `block` values, whose scales are quantized in blocks of `nested_block`, if not 0."""
    blocks = {"BLOCK_RUNS": block // RUN, "NESTED_BLOCK": nested_block}
    return Launcher(_decode_4bit, **blocks, TILE_RUNS=_TILE_RUNS, HAS_BF16=True, num_warps=4)


@functools.cache
def _table(quant_type: str, block: int, device: torch.device) -> Tensor:
    """The 16 values as bitsandbytes' kernel gives them. It has a table of its own, and ignores the `QuantState`'s."""
    codes = torch.arange(block // 2, device=device).remainder(16).to(torch.uint8)[:, None]
    one, shape = torch.ones(1, dtype=torch.float32, device=device), (block // 2, 2)
    pairs = torch.ops.bitsandbytes.dequantize_4bit.default(codes, one, block, quant_type, shape, torch.float32)
    table = pairs[:16, 1].contiguous()
    torch.cuda.current_stream(device).synchronize()  # Later calls may be on another stream.
    return table


@triton.jit
def _flushed(value: tl.tensor) -> tl.tensor:
    """Zero of the same sign in place of a subnormal number, since bitsandbytes is compiled with fast math."""
    return value * tl.where(tl.abs(value) < 1.1754943508222875e-38, 0.0, 1.0)


@triton.jit(do_not_specialize=["first", "runs"])
def _decode_4bit(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    nested_scales: tl.tensor,
    nested_table: tl.tensor,
    offset: tl.tensor,
    first: tl.tensor,
    runs: tl.tensor,
    BLOCK_RUNS: tl.constexpr,
    NESTED_BLOCK: tl.constexpr,
    TILE_RUNS: tl.constexpr,
    HAS_BF16: tl.constexpr,
) -> None:
    run, place = tl.program_id(0) * TILE_RUNS + tl.arange(0, TILE_RUNS)[:, None], tl.arange(0, 8)[None, :]
    inside, block = run < runs, (first + run) // BLOCK_RUNS
    words = tl.load(codes.to(tl.pointer_type(tl.int32)) + (first + run), mask=inside, other=0)
    if NESTED_BLOCK == 0:
        scale = tl.load(scales.to(tl.pointer_type(tl.float32)) + block, mask=inside, other=0)
    else:
        code = tl.load(scales.to(tl.pointer_type(tl.uint8)) + block, mask=inside, other=0).to(tl.int32)
        outer = tl.load(nested_scales + block // NESTED_BLOCK, mask=inside, other=0)
        scale = _flushed(tl.load(nested_table + code) * outer) + tl.load(offset)
    shifts = 4 * (place ^ 1)  # In each byte, the high half comes first.
    value = _flushed(tl.load(table + ((words >> shifts) & 15)) * scale)
    store(values + run.to(tl.int64) * 8 + place, value, inside, HAS_BF16)
