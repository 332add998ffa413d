"""One rank's flat part of a tensor, and the collective that makes tensors whole again."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from quantshard.core import ranges
from quantshard.core.rendezvous import meet, require_same_order

_BUCKET_BYTES = 2**25
_WIDEST_ITEM = 16


@dataclass(frozen=True)
class ShardGroup:
    """The ranks that divide a model, and how they cut each tensor."""

    rank: int
    size: int
    device: torch.device
    """Where this rank quantizes and computes."""
    home: torch.device
    """Where its shares are kept: the CPU when parameters are offloaded."""
    whole_rows: bool = False
    """FSDP2 cuts along dimension 0; ZeRO-3 cuts the flattened tensor anywhere."""
    process_group: dist.ProcessGroup | None = None
    team: dist.ProcessGroup | None = None
    """The ranks that load and use the model together, if not all do."""

    def chunk_length(self, shape: Sequence[int]) -> int:
        return ranges.chunk_length(math.prod(shape), self.size, max(1, math.prod(shape[1:])) if self.whole_rows else 1)

    def empty_share(self, shape: Sequence[int], dtype: torch.dtype, in_words: bool = False) -> "Share":
        """`in_words` cuts at multiples of 4 bytes, so that the share can be viewed as any storage dtype."""
        word = max(1, 4 // dtype.itemsize)
        chunk = ranges.chunk_length(math.prod(shape), self.size, word) if in_words else self.chunk_length(shape)
        share = Share(self, torch.Size(shape), torch.empty(chunk, dtype=dtype, device=self.home))
        if len(share.span) < chunk:
            share.local[len(share.span) :].zero_()
        return share

    def share_of(self, whole: torch.Tensor, in_words: bool = False) -> "Share":
        share = self.empty_share(whole.shape, whole.dtype, in_words)
        share.local[: len(share.span)].copy_(whole.reshape(-1)[ranges.within(share.span, 0)])
        return share


@dataclass(eq=False)
class Share:
    group: ShardGroup
    shape: torch.Size
    local: torch.Tensor
    """Flat, and padded with zeros to the same length on every rank."""
    name: str = "a tensor"
    """The same on every rank."""

    @property
    def span(self) -> range:
        return ranges.owned(self.shape.numel(), len(self.local), self.group.rank)

    @property
    def fits_group(self) -> bool:
        """Whether its group would cut it so. A view in another shape or dtype may not fit."""
        return bool(self.local.shape == (self.group.chunk_length(self.shape),))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.data.reshape(-1)
    return flat.view(torch.uint8) if flat.numel() else flat.new_empty(0, dtype=torch.uint8)


def as_words(tensor: torch.Tensor, dtype: torch.dtype, multiple: int = 1) -> torch.Tensor:
    """The same bytes as a flat tensor of `dtype`, padded with zeros to a multiple of `multiple` elements."""
    data = as_bytes(tensor)
    if padding := -len(data) % (dtype.itemsize * multiple):
        data = torch.cat([data, data.new_zeros(padding)])
    return data.view(dtype)


def assemble(shares: Iterable[Share], purpose: str | None) -> Iterator[torch.Tensor]:
    """Yield each share's whole tensor, with one collective per bucket of small ones.

    With a `purpose` the ranks meet first. Pass None only where the engine runs collectives of its own anyway.
    """
    bucket: list[Share] = []
    size = 0
    for share in shares:
        whole_bytes = share.local.nbytes * share.group.size
        if bucket and (size + whole_bytes > _BUCKET_BYTES or share.group != bucket[0].group):
            yield from _assemble_bucket(bucket, purpose)
            bucket, size = [], 0
        bucket.append(share)
        size += whole_bytes
    if bucket:
        yield from _assemble_bucket(bucket, purpose)


def assemble_bytes(share: Share, wanted: range, purpose: str) -> tuple[int, torch.Tensor]:
    """A run of the whole tensor's bytes that has those which each rank wants, and where it starts."""
    group, chunk = share.group, share.local.nbytes
    if len(wanted) < share.shape.numel() * share.local.itemsize:
        ends = [wanted.start - wanted.start % _WIDEST_ITEM, wanted.stop]
        start, stop = meet(purpose, ends, lambda spans: [min(map(min, spans)), max(map(max, spans))], group.team)
        parts = [ranges.overlap(range(start, stop), ranges.scaled(range(i, i + 1), chunk)) for i in range(group.size)]
        if 0 < (width := max(map(len, parts))) < chunk:
            own, part = share.local.new_zeros(width, dtype=torch.uint8), parts[group.rank]
            own[: len(part)] = as_bytes(share.local)[ranges.within(part, group.rank * chunk)]
            rows = next(assemble([Share(group, torch.Size([group.size, width]), own, share.name)], purpose))
            return start, torch.cat([row[: len(part)] for row, part in zip(rows, parts, strict=True)])
    return 0, next(assemble([share], purpose))


@torch.inference_mode(False)  # In older torch, gloo writes the result from a thread that is not in that mode.
def _assemble_bucket(shares: list[Share], purpose: str | None) -> list[torch.Tensor]:
    group = shares[0].group
    if group.size == 1:
        return [share.local.to(group.device)[: share.shape.numel()].view(share.shape) for share in shares]
    lengths = [share.local.nbytes for share in shares]
    # Allocate before meeting: a rank that runs out of memory must do so while the others can still hear of it.
    table = torch.empty(group.size, sum(lengths), dtype=torch.uint8, device=group.device)
    own = torch.cat([as_bytes(share.local) for share in shares]).to(group.device)
    if purpose:
        names = [f"{share.name} ({share.local.nbytes} bytes per rank)" for share in shares]
        meet(purpose, names, require_same_order, group.team)
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # Renamed in torch 2.13.
    gather(table.view(-1), own, group=group.process_group)
    return [
        columns.contiguous().view(-1).view(share.local.dtype)[: share.shape.numel()].view(share.shape)
        for share, columns in zip(shares, table.split(lengths, dim=1), strict=True)
    ]


def copy_from_rank0(
    tensor: torch.Tensor, device: torch.device, purpose: str | None = None, team: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """The first rank's bytes, on `device`. Overwrites `tensor` if it is there already."""
    result = tensor.data.to(device).contiguous()
    if dist.is_initialized() and result.numel():
        if purpose:
            meet(purpose, team=team)
        dist.broadcast(as_bytes(result), 0 if team is None else dist.get_global_rank(team, 0), team)
    return result
