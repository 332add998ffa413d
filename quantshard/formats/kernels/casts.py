"""Casts between float32 and the 16-bit floats, inside a kernel.

GPUs before sm80 have no instructions for bfloat16, and not every Triton emulates them. There `HAS_BF16` is False.
"""

import triton
import triton.language as tl


@triton.jit
def to_float32(value: tl.tensor, HAS_BF16: tl.constexpr) -> tl.tensor:
    if HAS_BF16:
        result = value.to(tl.float32)
    elif value.dtype == tl.bfloat16:
        result = (value.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        result = value.to(tl.float32)
    return result


@triton.jit
def to_bfloat16(value: tl.tensor, HAS_BF16: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest, and ties to even."""
    if HAS_BF16:
        result = value.to(tl.bfloat16)
    else:
        bits = value.to(tl.int32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        result = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return result


@triton.jit
def store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor, HAS_BF16: tl.constexpr) -> None:
    """Store float32 values in the pointer's dtype."""
    if pointer.dtype.element_ty == tl.bfloat16:
        tl.store(pointer, to_bfloat16(value, HAS_BF16), mask=mask)
    else:
        tl.store(pointer, value.to(pointer.dtype.element_ty), mask=mask)
