"""The orders in which formats pack small integers into words, and the functions that unpack and pack them."""

import enum
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from quantshard import ranges
from quantshard.ranges import ceil_div


class Order(enum.IntEnum):
    """How a matrix of small integers is packed. In a 32-bit word, the lowest bits come first."""

    PLAIN = 0
    """One to an element."""
    ACROSS = 1
    """A word has neighbouring columns. A 6-bit code may go on in the next word."""
    DOWN = 2
    """A word has neighbouring rows."""
    AWQ = 3
    """A word has four even columns, then the four odd ones."""
    EETQ = 4
    """Two rows take turns every 64 bytes. Of 16 columns, the first eight alternate with the others."""

    def stored_shape(self, rows: int, columns: int, bits: int) -> tuple[int, int]:
        """The shape of the tensor that holds a (rows, columns) matrix of such codes."""
        if self is Order.DOWN:
            return ceil_div(rows * bits, 32), columns
        return (rows, ceil_div(columns * bits, 32)) if self in (Order.ACROSS, Order.AWQ) else (rows, columns)


def cut(matrix: Tensor, spans: Sequence[range], device: torch.device | None = None) -> Tensor:
    """The rows and columns in `spans`, moved to `device` if that is given."""
    return matrix[tuple(ranges.within(span, 0) for span in spans)].to(device, non_blocking=True)


@functools.cache
def _shifts(order: Order, bits: int, device: torch.device) -> Tensor:
    """Where each of a word's codes begins, in a tensor that broadcasts along a new axis after the packed one."""
    places = [0, 4, 1, 5, 2, 6, 3, 7] if order is Order.AWQ else range(4 if bits == 6 else 32 // bits)
    shifts = torch.tensor([bits * place for place in places], dtype=torch.int32, device=device)
    return shifts[:, None] if order is Order.DOWN else shifts


def unpack(
    stored: Tensor,
    order: Order,
    bits: int,
    shape: tuple[int, int],
    spans: Sequence[range],
    device: torch.device | None = None,
    correction: int = 0,
) -> Tensor:
    """The codes in the rows and columns `spans` of a packed matrix of this `shape`, computed on `device`.

    `correction` is added to each word first.
    """
    if order is Order.PLAIN:
        return cut(stored.view(shape), spans, device)
    if order is Order.EETQ:
        pairs = stored.view(torch.uint8).view(shape[0] // 2, -1, 2, 4, 8, 2)
        rows = cut(pairs, [ranges.covering(spans[0], 2)], device).permute(0, 2, 1, 3, 5, 4).reshape(-1, shape[1])
        return rows.narrow(0, spans[0].start % 2, len(spans[0]))[:, ranges.within(spans[1], 0)]
    axis, in_words, count = 0 if order is Order.DOWN else 1, list(spans), 4 if bits == 6 else 32 // bits
    in_words[axis] = ranges.covering(spans[axis], count)
    if bits == 6:  # Four codes fill three bytes.
        triples = cut(stored.view(torch.uint8).view(shape[0], -1, 3), in_words, device).int()
        words = triples[..., 0] | triples[..., 1] << 8 | triples[..., 2] << 16
    else:
        words = cut(stored.flatten(1).view(torch.int32), in_words, device) + correction
    fields = (words.unsqueeze(axis + 1) >> _shifts(order, bits, words.device)).bitwise_and_(2**bits - 1)
    return fields.flatten(axis, axis + 1).narrow(axis, spans[axis].start % count, len(spans[axis]))


def pack(codes: Tensor, order: Order, bits: int, correction: int = 0) -> Tensor:
    """A tensor with the stored bytes of whole rows of int32 codes. The inverse of `unpack`."""
    if order is Order.PLAIN:
        return codes.to(torch.uint8)
    if order is Order.EETQ:
        return codes.to(torch.uint8).reshape(len(codes) // 2, 2, -1, 4, 2, 8).permute(0, 2, 1, 3, 5, 4)
    shifts, axis = _shifts(order, bits, codes.device), 0 if order is Order.DOWN else 1
    if missing := -codes.shape[axis] % len(shifts):
        codes = torch.nn.functional.pad(codes, (0, missing) if axis else (0, 0, 0, missing))
    words = (codes.unflatten(axis, (-1, len(shifts))) << shifts).sum(axis + 1, dtype=torch.int32)
    return words[..., None].view(torch.uint8)[..., :3] if bits == 6 else words.sub_(correction)
