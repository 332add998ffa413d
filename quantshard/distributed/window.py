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
        wanted: Each rank's ranges.
    """

    @torch.inference_mode(False)
    def __init__(
        self, shard: Callable[[], Tensor], wanted: Sequence[Sequence[range]], group: dist.ProcessGroup
    ) -> None:
        own, rank, everyone = as_bytes(shard()), group.rank(), range(group.size())
        held = [ranges.scaled(range(each, each + 1), len(own)) for each in everyone]

        def lent(lender: int, borrower: int) -> list[range]:
            """For each of the borrower's ranges, the part that the lender sends."""
            return [
                ranges.overlap(span, held[lender] if lender != borrower else range(0)) for span in wanted[borrower]
            ]

        sent, received = [lent(rank, each) for each in everyone], [lent(each, rank) for each in everyone]
        sent_sizes, received_sizes = ([sum(map(len, spans)) for spans in each] for each in (sent, received))
        arrived = own.new_zeros(sum(received_sizes))
        if any(ranges.overlap(span, held[each]) != span for each in everyone for span in wanted[each]):
            leaving = torch.cat([own[ranges.within(span, held[rank].start)] for spans in sent for span in spans])
            dist.all_to_all_single(arrived, leaving, received_sizes, sent_sizes, group=group)

        self._shard, self._held = shard, held[rank]
        self._sources: list[list[tuple[range, Tensor | None]]] = [[] for _ in wanted[rank]]
        """For each range, its parts in order, each with its copy. None stands for this rank's shard."""
        copies = iter(arrived.split([len(span) for spans in received for span in spans]))
        for lender, spans in enumerate(received):
            for sources, span, copy in zip(self._sources, spans, copies, strict=False):
                if span or lender == rank:
                    sources.append((span, copy) if span else (self._held, None))

    def read(self, spans: Sequence[range]) -> list[Tensor]:
        """Flat uint8 views that are these spans when laid end to end.

        There is one span for each of this rank's ranges, and it begins inside that. Where it goes on beyond the range
        or the tensor, its bytes may be zeros.
        """
        own, pieces = as_bytes(self._shard()), []
        for span, sources in zip(spans, self._sources, strict=True):
            rest = span
            for source, copy in sources:
                if rest and rest.start in source:
                    part = ranges.overlap(rest, source)
                    pieces.append((own if copy is None else copy)[ranges.within(part, source.start)])
                    rest = range(part.stop, span.stop)
            pieces += [own.new_zeros(len(rest))] if rest else []
        return pieces
