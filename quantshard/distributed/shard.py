"""Shards of tensors, their placement among the ranks, and the collectives on them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from quantshard import ranges
from quantshard.distributed.rendezvous import barrier, require_same_order

_BUCKET_BYTES = 2**25
_WIDEST_ITEM = 16


@dataclass(frozen=True)
class ShardGroup:
    """The ranks among which a model is sharded, and how their engine cuts a tensor."""

    rank: int
    size: int
    device: torch.device
    """Where this rank quantizes and computes."""
    home: torch.device
    """Where this rank keeps its shards: the CPU if parameters are offloaded."""
    whole_rows: bool = False
    """Whether tensors are cut along dimension 0, as by FSDP2. ZeRO-3 cuts the flattened tensor anywhere."""
    process_group: dist.ProcessGroup | None = None
    load_group: dist.ProcessGroup | None = None
    """The ranks that load and use the model together, if not all ranks do."""

    def chunk_length(self, shape: Sequence[int]) -> int:
        """The number of elements in each rank's shard of a tensor of this shape, padding included."""
        return ranges.chunk_length(math.prod(shape), self.size, max(1, math.prod(shape[1:])) if self.whole_rows else 1)


class Placement(NamedTuple):
    """How one parameter is sharded: among which ranks, and where it may be cut."""

    group: ShardGroup
    multiple: int = 0
    """Each shard is a multiple of this many bytes. With 0, the tensor is cut as the group's engine cuts it."""

    def empty_shard(self, shape: Sequence[int], dtype: torch.dtype) -> "Shard":
        """This rank's shard of a tensor of this shape. Only its padding is initialised."""
        group, unit = self.group, max(1, self.multiple // dtype.itemsize)
        length = (
            ranges.chunk_length(math.prod(shape), group.size, unit) if self.multiple else group.chunk_length(shape)
        )
        local = torch.empty(length, dtype=dtype, device=group.home)
        shard = Shard(group, torch.Size(shape), local, multiple=self.multiple)
        if len(shard.span) < length:
            shard.local[len(shard.span) :].zero_()
        return shard

    def shard_of(self, full: torch.Tensor) -> "Shard":
        """A copy of this rank's shard of a full tensor."""
        shard = self.empty_shard(full.shape, full.dtype)
        shard.local[: len(shard.span)].copy_(full.reshape(-1)[ranges.within(shard.span, 0)])
        return shard

    @property
    def for_scales(self) -> "Placement":
        """The placement of this weight's scales. They can then be viewed as any dtype that the weight may have."""
        return Placement(self.group, 4)


@dataclass(eq=False)
class Shard:
    """One rank's part of a tensor of this `shape`."""

    group: ShardGroup
    shape: torch.Size
    local: torch.Tensor
    """Flat, and padded with zeros to the same length on every rank."""
    name: str = "a tensor"
    """The parameter's name, for messages and to check that all ranks gather the same tensor."""
    multiple: int = 0
    """The `Placement.multiple` by which it was cut."""

    @property
    def span(self) -> range:
        """The flat indices of the full tensor that this rank holds."""
        return ranges.owned(self.shape.numel(), len(self.local), self.group.rank)

    @property
    def fits_group(self) -> bool:
        """Whether the group's engine would cut it like this. A view in another shape or dtype may not fit."""
        return bool(self.local.shape == (self.group.chunk_length(self.shape),))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat uint8 view of the tensor."""
    flat = tensor.data.reshape(-1)
    return flat.view(torch.uint8) if flat.numel() else flat.new_empty(0, dtype=torch.uint8)


def reinterpret_as(tensor: torch.Tensor, dtype: torch.dtype, multiple: int = 1) -> torch.Tensor:
    """The same bytes as a flat tensor of `dtype`, padded with zeros to a multiple of `multiple` elements."""
    data = as_bytes(tensor)
    if padding := -len(data) % (dtype.itemsize * multiple):
        data = torch.cat([data, data.new_zeros(padding)])
    return data.view(dtype)


def all_gather(shards: Iterable[Shard], purpose: str | None) -> Iterator[torch.Tensor]:
    """Yield each shard's full tensor, with one collective for each bucket of small ones.

    With a `purpose`, such as "save the model", a barrier first checks that all ranks have come for the same tensors.
    Pass None only where the engine runs collectives of its own anyway.
    """
    bucket: list[Shard] = []
    size = 0
    for shard in shards:
        full_bytes = shard.local.nbytes * shard.group.size
        if bucket and (size + full_bytes > _BUCKET_BYTES or shard.group != bucket[0].group):
            yield from _all_gather_bucket(bucket, purpose)
            bucket, size = [], 0
        bucket.append(shard)
        size += full_bytes
    if bucket:
        yield from _all_gather_bucket(bucket, purpose)


def all_gather_range(shard: Shard, wanted: range, purpose: str) -> tuple[int, torch.Tensor]:
    """All-gather only the bytes that some rank wants. Returns the offset at which they start, and the bytes."""
    group, chunk = shard.group, shard.local.nbytes
    if len(wanted) < shard.shape.numel() * shard.local.itemsize:
        ends = [wanted.start - wanted.start % _WIDEST_ITEM, wanted.stop]
        start, stop = barrier(
            purpose, ends, lambda spans: [min(map(min, spans)), max(map(max, spans))], group.load_group
        )
        parts = [ranges.overlap(range(start, stop), ranges.scaled(range(i, i + 1), chunk)) for i in range(group.size)]
        if 0 < (width := max(map(len, parts))) < chunk:
            own, part = shard.local.new_zeros(width, dtype=torch.uint8), parts[group.rank]
            own[: len(part)] = as_bytes(shard.local)[ranges.within(part, group.rank * chunk)]
            rows = next(all_gather([Shard(group, torch.Size([group.size, width]), own, shard.name)], purpose))
            return start, torch.cat([row[: len(part)] for row, part in zip(rows, parts, strict=True)])
    return 0, next(all_gather([shard], purpose))


@torch.inference_mode(False)  # In older torch, gloo writes the result from a thread that is not in that mode.
def _all_gather_bucket(shards: list[Shard], purpose: str | None) -> list[torch.Tensor]:
    group = shards[0].group
    if group.size == 1:
        return [shard.local.to(group.device)[: shard.shape.numel()].view(shard.shape) for shard in shards]
    lengths = [shard.local.nbytes for shard in shards]
    # Allocate before the barrier: a rank that runs out of memory must do so while the others can still hear of it.
    table = torch.empty(group.size, sum(lengths), dtype=torch.uint8, device=group.device)
    own = torch.cat([as_bytes(shard.local) for shard in shards]).to(group.device)
    if purpose:
        names = [f"{shard.name} ({shard.local.nbytes} bytes per rank)" for shard in shards]
        barrier(purpose, names, require_same_order, group.load_group)
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # Renamed in torch 2.13.
    gather(table.view(-1), own, group=group.process_group)
    return [
        columns.contiguous().view(-1).view(shard.local.dtype)[: shard.shape.numel()].view(shard.shape)
        for shard, columns in zip(shards, table.split(lengths, dim=1), strict=True)
    ]


def broadcast_from_rank0(
    tensor: torch.Tensor, device: torch.device, purpose: str | None = None, load_group: dist.ProcessGroup | None = None
) -> torch.Tensor:
    """The first rank's values, on `device`. It overwrites `tensor` if that is on the device already."""
    result = tensor.data.to(device).contiguous()
    if dist.is_initialized() and result.numel():
        if purpose:
            barrier(purpose, load_group=load_group)
        dist.broadcast(as_bytes(result), 0 if load_group is None else dist.get_global_rank(load_group, 0), load_group)
    return result
