"""Byte ranges of a sharded tensor that a rank can read without communicating."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from quantshard import ranges
from quantshard.distributed.shard import as_bytes


class Window:
    """This rank's ranges of a sharded tensor's bytes. It keeps a copy of those that are in other ranks' shards.

    All ranks of `group` create it together.

    Args:
        shard: Returns this rank's shard. The shards are equally long, and follow each other in the order of the ranks.
        wanted: Each rank's ranges. Bytes past the last shard read as zeros.
    """

    @torch.inference_mode(False)
    def __init__(
        self, shard: Callable[[], Tensor], wanted: Sequence[Sequence[range]], group: dist.ProcessGroup
    ) -> None:
        self._shard, own, rank = shard, as_bytes(shard()), group.rank()
        held = [ranges.scaled(range(index, index + 1), len(own)) for index in range(group.size())]

        def lent(lender: int, borrower: int) -> list[range]:
            return [ranges.overlap(span, held[lender]) for span in wanted[borrower] if lender != borrower]

        sent = [lent(rank, other) for other in range(len(held))]
        sizes = [[len(span) for span in lent(other, rank)] for other in range(len(held))]
        arrived = own.new_zeros(sum(map(sum, sizes)))
        if any(ranges.overlap(span, held[at]) != span for at, spans in enumerate(wanted) for span in spans):
            leaving = torch.cat([own[ranges.within(span, held[rank].start)] for spans in sent for span in spans])
            counts = [sum(map(len, spans)) for spans in sent]
            dist.all_to_all_single(arrived, leaving, list(map(sum, sizes)), counts, group=group)
        by_lender = [
            part.split(lengths) if lengths else ()
            for part, lengths in zip(arrived.split(list(map(sum, sizes))), sizes, strict=True)
        ]

        self._pieces: list[slice | Tensor] = []
        """In order: slices of this rank's shard, and copies."""
        for index, span in enumerate(wanted[rank]):
            for other, part in enumerate(ranges.overlap(span, each) for each in held):
                if part:
                    self._pieces.append(
                        ranges.within(part, held[rank].start) if other == rank else by_lender[other][index]
                    )
            if beyond := ranges.overlap(span, range(held[-1].stop, span.stop)):
                self._pieces.append(own.new_zeros(len(beyond)))

    def pieces(self) -> list[Tensor]:
        """Flat uint8 tensors that are the ranges when laid end to end. Nothing is copied."""
        own = as_bytes(self._shard())
        return [own[piece] if isinstance(piece, slice) else piece for piece in self._pieces]
