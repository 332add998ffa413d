"""Layouts of 4-, 6- and 8-bit floats that several formats share, each under keys of its own."""

from collections.abc import Sequence

import torch

from quantshard.formats.coding import Coding, grid_of
from quantshard.formats.orders import Order
from quantshard.formats.packing import FLOATS, Part, Parts

Shape = tuple[int, int]

MX_BLOCK = 1, 32
E8M0 = (torch.uint8, getattr(torch, "float8_e8m0fnu", torch.uint8))
"""The dtypes in which powers of two are stored."""


def take_codes(parts: Parts, suffix: str, shape: Shape, bits: int) -> tuple[Part, Order]:
    """Take e4m3 codes, or narrower ones that are packed into bytes along the inputs, lowest bits first."""
    if bits == 8:
        return parts.take(suffix, [torch.float8_e4m3fn], shape), Order.PLAIN
    stored_shape = shape[0], 4 * Order.ACROSS.stored_shape(*shape, bits)[1]
    return parts.take(suffix, [torch.uint8, torch.int8], stored_shape), Order.ACROSS


def fp8(parts: Parts, shape: Shape, block: Shape, scale_key: str, scale_shapes: Sequence[tuple[int, ...]]) -> Coding:
    """An e4m3 `weight`, and a float for each block, in a tensor that has one of `scale_shapes`."""
    codes, order = take_codes(parts, "weight", shape, 8)
    scales = parts.take(scale_key, FLOATS[::-1], *scale_shapes)
    return Coding(shape, 8, codes, order, scales, block, torch.float32, is_float=True)


def mx(parts: Parts, shape: Shape, bits: int, code_key: str, scale_key: str) -> Coding:
    """Microscaling (MXFP4, MXFP6 and MXFP8): a power of two for every 32 inputs."""
    codes, order = take_codes(parts, code_key, shape, bits)
    scales = parts.take(scale_key, E8M0, grid_of(shape, MX_BLOCK))
    return Coding(shape, bits, codes, order, scales, MX_BLOCK, torch.float32, is_float=True)


def nvfp4(parts: Parts, shape: Shape, group_size: int, code_key: str, global_key: str) -> Coding:
    """NVFP4: e2m1 codes, an e4m3 `weight_scale` for each group of inputs, and one float32 for the matrix."""
    (codes, order), block = take_codes(parts, code_key, shape, 4), (1, group_size)
    scales = parts.take("weight_scale", [torch.float8_e4m3fn], grid_of(shape, block))
    global_scale = parts.take(global_key, [torch.float32], (1,), ())
    return Coding(shape, 4, codes, order, scales, block, torch.float32, is_float=True, global_scale=global_scale)
