"""One Triton kernel that decodes any `Coding` in a single pass. It is compiled for each layout and shape.

Each thread takes a run of eight columns down a few rows. With one run to a thread, Triton passes nothing through
shared memory. Floats are built from bits, so that it needs no FP8 hardware.
"""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantshard.formats.coding import is_e8m0
from quantshard.formats.kernels.casts import store, to_bfloat16, to_float32
from quantshard.formats.kernels.launcher import Launcher
from quantshard.formats.orders import Order
from quantshard.formats.packing import ALIGNMENT, Part

if TYPE_CHECKING:
    from quantshard.formats.coding import Coding

_PLAIN, _ACROSS, _DOWN, _AWQ, _EETQ = (tl.constexpr(order.value) for order in Order)
_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_PARTS = ("CODES", "SCALES", "ZEROS", "GROUPS", "GLOBAL_SCALE")


class Kernel:
    """The kernel's compile-time constants for one coding, and its launch."""

    def __init__(self, coding: "Coding", tile_rows: int = 8, warps: int = 4) -> None:
        """`tile_rows` is a multiple of 8, the most rows that share a word."""
        (rows, columns), tile_runs = coding.shape, 32 * warps
        block_rows, block_columns = coding.block
        self._shape = coding.shape
        self._tiles = triton.cdiv(rows, tile_rows) * triton.cdiv(columns, 8 * tile_runs)
        self._parts = {name: getattr(coding, name.lower()) for name in _PARTS}
        self._constants: dict[str, object] = {
            **{f"{name}_STEP": 0 for name in (*_PARTS, "MATRIX")},
            "ROW_STEP": columns,
            "ROWS": rows,
            "COLUMNS": columns,
            "BITS": coding.bits,
            "ORDER": coding.order.value,
            "IS_FLOAT": coding.is_float,
            "OFFSET": coding.offset,
            "BLOCK_ROWS": block_rows if block_rows < rows else tile_rows * triton.cdiv(rows, tile_rows),
            "BLOCK_COLUMNS": block_columns if block_columns < columns else 8 * triton.cdiv(columns, 8),
            "SCALES": coding.scales.start,
            "SCALE_TYPE": _TYPES.get(coding.scales.dtype, tl.uint8 if is_e8m0(coding.scales.dtype) else tl.int8),
            "ZEROS": _start(coding.zeros),
            "ZEROS_ORDER": coding.zeros_order.value,
            "CORRECTION": coding.zeros_correction,
            "ROW_GROUPS": _start(coding.groups if coding.transposed else None),
            "COLUMN_GROUPS": _start(None if coding.transposed else coding.groups),
            "GLOBAL_SCALE": _start(coding.global_scale),
            "DIVIDES": coding.divides,
            "TO_FLOAT16": coding.rounding == torch.float16,
            "TO_BFLOAT16": coding.rounding == torch.bfloat16,
            "HAS_BF16": True,
            "TILE_ROWS": tile_rows,
            "TILE_RUNS": tile_runs,
            "num_warps": warps,
        }
        self._launchers: dict[tuple[int, ...], Launcher] = {}

    def __call__(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        """The matrix in the stored orientation, from its packing's bytes."""
        matrix = data.new_empty(self._shape, dtype=dtype)
        aligned = data.clone() if data.data_ptr() % ALIGNMENT else data
        self.launcher()((self._tiles, 1, 1), (matrix, aligned), (0,))
        return matrix

    def fill(self, matrices: Tensor, data: Tensor, first: int, stride: int) -> Tensor:
        """Like `Coding.fill`, but `matrices` has the stored orientation."""
        if matrices.stride(-1) != 1:
            return matrices.copy_(self.fill(matrices.new_empty(matrices.shape), data, first, stride))
        self.launcher(stride, *matrices.stride()[:2])((self._tiles, len(matrices), 1), (matrices, data), (first,))
        return matrices

    def launcher(self, *strides: int) -> Launcher:
        """The kernel for a matrix, or for a stack with these `strides`: of its bytes, its matrices and their rows."""
        if strides not in self._launchers:
            steps: dict[str, object] = {}
            if strides:
                steps = {f"{name}_STEP": part.step or strides[0] for name, part in self._parts.items() if part}
                steps |= {"MATRIX_STEP": strides[1], "ROW_STEP": strides[2]}
            self._launchers[strides] = Launcher(_decode, **self._constants | steps)
        return self._launchers[strides]


def _start(part: Part | None) -> int:
    """A part's byte offset. The codes come first, so 0 can stand for a part that is absent."""
    return part.start if part else 0


@triton.jit
def _at(data: tl.tensor, TYPE: tl.constexpr, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load from `data`, taken as an array of `TYPE`. Triton 3.0 does not unwrap that constant by itself."""
    return tl.load(data.to(tl.pointer_type(TYPE.value)) + index, mask=mask, other=0)


@triton.jit
def _group(data: tl.tensor, index: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Load group indices, wrapped into range so that no bytes can cause a read outside the scales."""
    return (_at(data, tl.int32, index, mask) & 0xFFFF) % COUNT


@triton.jit
def _e4m3(signed_byte: tl.tensor) -> tl.tensor:
    bits = signed_byte.to(tl.int32)
    value = ((bits << 20) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    return tl.where(tl.abs(value) == 480.0, float("nan"), value)


@triton.jit
def _small_float(code: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """An e2m1 or e2m3 code. The mask keeps its sign, and the other bits from bit 24 down."""
    return (((code << (32 - BITS)) >> 6) & -0x7E000001).to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def _scale(stored: tl.tensor, HAS_BF16: tl.constexpr) -> tl.tensor:
    """A scale in float32. Unsigned bytes are e8m0, and signed ones e4m3."""
    if stored.dtype == tl.uint8:  # Up to Triton 3.3, a dtype never equals one that was passed as a constant.
        bits = stored.to(tl.int32) << 23
        value = tl.where((stored == 0) | (stored == 255), bits | 1 << 22, bits).to(tl.float32, bitcast=True)
    else:
        value = _e4m3(stored) if stored.dtype == tl.int8 else to_float32(stored, HAS_BF16)
    return value


@triton.jit
def _plus_2_to_23(code: tl.tensor) -> tl.tensor:
    """The float `code + 2**23`, built from bits. That is faster than converting, and a difference of two is exact."""
    return (code | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _across(
    data: tl.tensor,
    row: tl.tensor,
    run: tl.tensor,
    place: tl.tensor,
    mask: tl.tensor,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    ORDER: tl.constexpr,
    CORRECTION: tl.constexpr,
) -> tl.tensor:
    """The codes of eight consecutive columns, in a matrix that is packed along its rows."""
    WORDS: tl.constexpr = (COLUMNS * BITS + 31) // 32
    if BITS == 4:
        words = _at(data, tl.int32, row * WORDS + run, mask & (run < WORDS))
        shifts = 4 * (place // 2) + 16 * (place % 2) if ORDER == _AWQ else 4 * place
    elif BITS == 6:  # The eight codes fill three halves of a word.
        at, present = 2 * row * WORDS + 3 * run, mask & (3 * run < 2 * WORDS)
        low = _at(data, tl.uint16, at, present).to(tl.int32)
        middle = _at(data, tl.uint16, at + 1, present).to(tl.int32)
        high = _at(data, tl.uint16, at + 2, present).to(tl.int32)
        words, shifts = tl.where(place < 4, low | middle << 16, middle >> 8 | high << 8), 6 * (place % 4)
    else:
        first = _at(data, tl.int32, row * WORDS + 2 * run, mask & (2 * run < WORDS))
        second = _at(data, tl.int32, row * WORDS + 2 * run + 1, mask & (2 * run + 1 < WORDS))
        words, shifts = tl.where(place < 4, first, second), 8 * (place % 4)
    return ((words + CORRECTION) >> shifts) & (2**BITS - 1)


@triton.jit(do_not_specialize=["first"])
def _decode(
    matrix: tl.tensor,
    data: tl.tensor,
    first: tl.tensor,
    CODES_STEP: tl.constexpr,
    SCALES_STEP: tl.constexpr,
    ZEROS_STEP: tl.constexpr,
    GROUPS_STEP: tl.constexpr,
    GLOBAL_SCALE_STEP: tl.constexpr,
    MATRIX_STEP: tl.constexpr,
    ROW_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    ORDER: tl.constexpr,
    IS_FLOAT: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    SCALES: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    ZEROS: tl.constexpr,
    ZEROS_ORDER: tl.constexpr,
    CORRECTION: tl.constexpr,
    ROW_GROUPS: tl.constexpr,
    COLUMN_GROUPS: tl.constexpr,
    GLOBAL_SCALE: tl.constexpr,
    DIVIDES: tl.constexpr,
    TO_FLOAT16: tl.constexpr,
    TO_BFLOAT16: tl.constexpr,
    HAS_BF16: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RUNS: tl.constexpr,
) -> None:
    TILES_ACROSS: tl.constexpr = (COLUMNS + 8 * TILE_RUNS - 1) // (8 * TILE_RUNS)
    GRID_ROWS: tl.constexpr = (ROWS + BLOCK_ROWS - 1) // BLOCK_ROWS
    GRID_COLUMNS: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    PER_WORD: tl.constexpr = 32 // BITS

    expert = (first + tl.program_id(1)).to(tl.int64)
    matrix += tl.program_id(1).to(tl.int64) * MATRIX_STEP
    codes_at, scales_at = data + expert * CODES_STEP, data + SCALES + expert * SCALES_STEP
    zeros_at, groups_at = data + ZEROS + expert * ZEROS_STEP, data + ROW_GROUPS + COLUMN_GROUPS + expert * GROUPS_STEP

    top = tl.program_id(0) // TILES_ACROSS * TILE_ROWS
    if ROWS * ROW_STEP >= 2**31:
        top = top.to(tl.int64)
    run = tl.program_id(0) % TILES_ACROSS * TILE_RUNS + tl.arange(0, TILE_RUNS)[:, None]
    place = tl.arange(0, 8)[None, :]
    column = 8 * run + place
    in_columns = column < COLUMNS
    if COLUMN_GROUPS != 0:
        block_column, has_column = _group(groups_at, column, in_columns, GRID_COLUMNS), in_columns
    elif BLOCK_COLUMNS % 8 == 0:
        block_column, has_column = run // (BLOCK_COLUMNS // 8), 8 * run < COLUMNS
    else:
        block_column, has_column = column // BLOCK_COLUMNS, in_columns
    if GLOBAL_SCALE != 0:
        global_scale = tl.load((data + GLOBAL_SCALE + expert * GLOBAL_SCALE_STEP).to(tl.pointer_type(tl.float32)))

    for turn in tl.static_range(TILE_ROWS):
        row = top + turn
        has_row = (row < ROWS) | (ROWS % TILE_ROWS == 0)
        inside = has_row & in_columns
        if ORDER == _DOWN:
            if turn % PER_WORD == 0:
                words = _at(codes_at, tl.int32, row // PER_WORD * COLUMNS + column, inside)
            code = (words >> BITS * (turn % PER_WORD)) & (2**BITS - 1)
        elif ORDER == _PLAIN:
            code = _at(codes_at, tl.int8, row * COLUMNS + column, inside).to(tl.int32)
        elif ORDER == _EETQ:
            pair = row // 2 * COLUMNS + run // 8 * 64 + turn % 2 * 32 + run % 8 // 2 * 8 + place
            code = (_at(codes_at, tl.int16, pair, inside).to(tl.int32) >> 8 * (run % 2)) & 255
        else:
            code = _across(codes_at, row, run, place, has_row, COLUMNS, BITS, ORDER, 0)

        if turn == 0 or (ROW_GROUPS != 0 or BLOCK_ROWS % TILE_ROWS != 0):  # Triton 3.3 cannot chain `or`.
            block_row = _group(groups_at, row, has_row, GRID_ROWS) if ROW_GROUPS != 0 else row // BLOCK_ROWS
            block, has_block = block_row * GRID_COLUMNS + block_column, has_row & has_column
            scale = _scale(_at(scales_at, SCALE_TYPE, block, has_block), HAS_BF16)
            if GLOBAL_SCALE != 0:
                scale = tl.math.div_rn(scale, global_scale) if DIVIDES else scale * global_scale

            if ZEROS == 0:
                zero = 2.0**23 + OFFSET
            elif ZEROS_ORDER == _PLAIN:
                zero = 2.0**23 + OFFSET + _at(zeros_at, tl.int8, block, has_block).to(tl.float32)
            elif ZEROS_ORDER == _DOWN:
                if turn % PER_WORD == 0:  # Here each row has its own.
                    zeros = _at(zeros_at, tl.int32, row // PER_WORD * GRID_COLUMNS + block_column, has_block)
                zero = _plus_2_to_23((zeros >> BITS * (turn % PER_WORD)) & (2**BITS - 1))
            else:
                zeros = _across(zeros_at, block_row, run, place, has_row, COLUMNS, BITS, ZEROS_ORDER, CORRECTION)
                zero = _plus_2_to_23(zeros)

        if IS_FLOAT:
            value = _e4m3(code) if BITS == 8 else _small_float(code, BITS)
        elif ORDER == _PLAIN:
            value = _plus_2_to_23(code + 128) - (zero + 128)
        else:
            value = _plus_2_to_23(code) - zero
        value *= scale
        if TO_FLOAT16:
            value = value.to(tl.float16).to(tl.float32)
        if TO_BFLOAT16:
            value = to_float32(to_bfloat16(value, HAS_BF16), HAS_BF16)
        store(matrix + row * ROW_STEP + column, value, inside, HAS_BF16)
