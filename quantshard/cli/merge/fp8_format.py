"""`--format fp8`: the outputs that quantize a matrix to FP8 anew."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from quantshard import ranges
from quantshard.cli.merge import lazy
from quantshard.cli.merge.outputs import Entry, Output, Piece, Rounder, Weight
from quantshard.cli.merge.rounding import Block
from quantshard.formats.grids import E4M3
from quantshard.formats.recoder import TINY_SCALE

_CANDIDATES, _SAMPLES = 32, 32
_TOLERANCE = 0.02


def by_row(key: str, weight: Weight, rounder: Rounder) -> Output:
    """`weight` and a float32 `weight_scale` for each of its rows, of a matrix or a stack."""
    return _output(key, f"{key}_scale", weight, rounder, (1, weight.tensor.shape[-1]))


def by_block(key: str, weight: Weight, rounder: Rounder, block: tuple[int, int]) -> Output:
    """`weight` and a float32 `scale` for each block, a power of two, as DeepSeek-V4 has them."""
    return _output(key, f"{key.removesuffix('weight')}scale", weight, rounder, block)


def _output(key: str, scale_key: str, weight: Weight, rounder: Rounder, block: tuple[int, int]) -> Output:
    *experts, height, width = weight.tensor.shape
    grid = ranges.ceil_div(height, block[0]), ranges.ceil_div(width, block[1])

    def run(expert: int) -> Iterator[Piece]:
        for rows in lazy.row_blocks(height, width, block[0]):
            values = rounder.read(weight, expert, rows, range(width))
            if block[0] == 1:
                scales = spread = _row_scales(values.after)
            else:
                scales = (_largest(values.after, block) / E4M3.high).clamp_(min=TINY_SCALE).log2_().ceil_().exp2_()
                spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(rows), :width]
            yield Piece(key, (expert * height + rows.start) * width, _codes(values, spread))
            yield Piece(scale_key, (expert * grid[0] + rows.start // block[0]) * grid[1] * scales.itemsize, scales)

    entries = {
        key: Entry(torch.float8_e4m3fn, (*experts, height, width)),
        scale_key: Entry(torch.float32, (*experts, *grid)),
    }
    return Output(entries, lambda: (functools.partial(run, expert) for expert in range(math.prod(experts))))


def _largest(values: Tensor, block: tuple[int, int]) -> Tensor:
    """The largest magnitude in each block."""
    padding = 0, -values.shape[1] % block[1], 0, -len(values) % block[0]
    sizes = torch.nn.functional.pad(values.abs(), padding) if any(padding) else values.abs()
    return sizes.unflatten(1, (-1, block[1])).amax(2).unflatten(0, (-1, block[0])).amax(1)


def _row_scales(values: Tensor) -> Tensor:
    """For each row, the scale that rounds its largest weights best. Those tend to meet the largest activations.

    The candidates span one octave, since doubling a float's scale changes nothing. They are exact in bfloat16, to
    which a loader may cast them.
    """
    large = _largest(values, (1, ranges.ceil_div(values.shape[1], _SAMPLES)))
    least = (large.amax(1, keepdim=True) / E4M3.high).clamp_(min=TINY_SCALE)
    octave = torch.arange(1, _CANDIDATES + 1, device=values.device).div(_CANDIDATES).exp2()
    candidates = (least * octave).bfloat16().float()
    positions = large[:, None] / candidates[:, :, None]
    errors = E4M3.nearest(positions).sub_(positions).mul_(positions).square_().sum(2).mul_((candidates / least) ** 4)
    return candidates.gather(1, errors.argmin(1, keepdim=True))


def _codes(block: Block, scales: Tensor) -> Tensor:
    """The nearest values, if they keep the update. They do where the base is spread evenly between FP8's values.

    Where it is not, as with 4-bit floats, the base goes to its nearest value, and the update is rounded at random from
    there. Rounding the sum at random would double the base's own error.
    """
    positions = block.after / scales
    values = E4M3.nearest(positions)
    if not (block.seed is None or block.before is None or block.after is block.before):
        start, update = E4M3.nearest(block.before / scales), block.update.view(-1)
        kept, size = (values - start).mul_(scales).view(-1) @ update, update @ update
        if (kept - size).abs() > _TOLERANCE * size:
            moved = start.addcdiv_(block.update, scales).clamp_(E4M3.low, E4M3.high)
            lower, step = E4M3.cell(moved)
            values = block.step_up(lower, step, moved.sub_(lower).div_(step))
    block.count((values - positions).mul_(scales))
    return values.to(torch.float8_e4m3fn)
