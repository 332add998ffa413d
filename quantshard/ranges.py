"""Arithmetic on index ranges: which elements, bytes and blocks a rank owns."""

import itertools
from collections.abc import Iterator, Sequence


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def chunk_length(numel: int, world: int, row: int = 1) -> int:
    """The elements in each rank's shard, padding included, if no shard may end inside a `row` of elements."""
    return ceil_div(ceil_div(numel, row), world) * row


def owned(numel: int, chunk: int, rank: int) -> range:
    """The flat indices in a rank's shard. The last ranks may own fewer than `chunk`, or none."""
    return range(min(rank * chunk, numel), min((rank + 1) * chunk, numel))


def scaled(span: range, factor: int) -> range:
    """The same range in a unit that is `factor` times smaller, such as bytes for elements."""
    return range(span.start * factor, span.stop * factor)


def overlap(first: range, second: range) -> range:
    start = max(first.start, second.start)
    return range(start, max(start, min(first.stop, second.stop)))


def within(span: range, origin: int) -> slice:
    """`span` as a slice of a buffer whose first element has the index `origin`."""
    return slice(span.start - origin, span.stop - origin)


def blocks_to_quantize(packed_bytes: range, bytes_per_block: int, scales: range) -> range:
    """The shortest run of blocks that yields these packed bytes and these scales (one scale per block)."""
    spans = [scales] if scales else []
    if packed_bytes:
        spans.append(range(packed_bytes.start // bytes_per_block, ceil_div(packed_bytes.stop, bytes_per_block)))
    return range(min(span.start for span in spans), max(span.stop for span in spans)) if spans else range(0)


def covering(span: range, step: int) -> range:
    """The indices of the blocks of `step` elements that `span` touches."""
    return range(span.start // step, ceil_div(span.stop, step))


def widened(span: range, step: int) -> range:
    """`span`, extended to whole blocks of `step` elements."""
    return scaled(covering(span, step), step)


def aligned_pieces(span: range, length: int, grain: int) -> Iterator[range]:
    """Split `span` into pieces of about `length` that meet at multiples of `grain`."""
    return (overlap(piece, span) for piece in pieces(widened(span, grain), max(1, length // grain) * grain) if span)


def consecutive(numbers: Sequence[int | None]) -> Iterator[tuple[int, range]]:
    """Each run of consecutive numbers, with the index at which it starts. None is skipped."""
    shifts, index = (None if number is None else number - at for at, number in enumerate(numbers)), 0
    for shift, members in itertools.groupby(shifts):
        count = len(list(members))
        if shift is not None:
            yield index, range(index + shift, index + shift + count)
        index += count


def pieces(span: range, length: int) -> Iterator[range]:
    """Split `span` into pieces of `length`. The last may be shorter."""
    return (range(start, min(start + length, span.stop)) for start in range(span.start, span.stop, length))
