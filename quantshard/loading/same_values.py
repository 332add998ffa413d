"""Checks that all ranks load the same values, when they read different copies of a checkpoint.

Each rank keeps a part of what it reads, so copies that differ anywhere would give a mixture of models. Ranks with the
same files read nothing more. Otherwise each copy is read once in full, divided among the ranks that have it.
"""

import math
import os
import re
import uuid
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Any

from quantshard import ranges
from quantshard.checkpoint import Stored, bytes_of
from quantshard.distributed import Rendezvous, is_single_process
from quantshard.errors import RankError

_PURPOSE = "compare checkpoints"
_PIECE_BYTES = 2**22
_THREADS = 4


def require_same_values(rendezvous: Rendezvous, files: Sequence[str], tensors: Stored) -> None:
    """Raise a `RankError` on every rank unless all have these `tensors`, which come from `files` if they have any."""
    if is_single_process():
        return
    rank, identity = rendezvous.store_and_rank()[1], repr(sorted(map(_identity, files))) if files else uuid.uuid4().hex
    copy_of = rendezvous.exchange(_PURPOSE, sha256(identity.encode()).hexdigest(), _first_rank_with_each)
    if not any(copy_of):
        return

    readers = [other for other, copy in enumerate(copy_of) if copy == copy_of[rank]]
    own = sorted(tensors, key=lambda key: (tensors[key].nbytes, key))[readers.index(rank) :: len(readers)]
    with ThreadPoolExecutor(_THREADS) as pool:
        checksums = dict(zip(own, pool.map(lambda key: _checksum(key, tensors[key]), own), strict=True))

    def first_odd_copy(sums: list[int]) -> int:
        totals = dict.fromkeys(copy_of, 0)
        for copy, each in zip(copy_of, sums, strict=True):
            totals[copy] += each
        return next((copy for copy, total in totals.items() if total != totals[0]), 0)

    def name_the_tensor(lists: list[Any]) -> None:
        first, other = ({k: v for at, each in enumerate(lists) if copy_of[at] == c for k, v in each} for c in (0, odd))
        key = min(key for key in first if first[key] != other[key])
        raise RankError(f"rank {odd} and rank 0 have different checkpoints: {key} has other values")

    if odd := rendezvous.exchange(_PURPOSE, sum(checksums.values()), first_odd_copy):
        rendezvous.exchange(_PURPOSE, list(checksums.items()) if copy_of[rank] in (0, odd) else [], name_the_tensor)


def _identity(path: str) -> str:
    """A text that is equal for one file on any host that mounts it, and for files with one hash in the hub's cache."""
    if blob := re.search(r"/blobs/([0-9a-f]{64}|[0-9a-f]{40})$", os.path.realpath(path)):
        return blob[1]
    status = os.stat(path)
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _first_rank_with_each(identities: list[str]) -> list[int]:
    """For each rank, the first rank that has the same copy of the checkpoint."""
    first: dict[str, int] = {}
    return [first.setdefault(identity, rank) for rank, identity in enumerate(identities)]


def _checksum(key: str, tensor: Any) -> int:
    checksum, length = zlib.crc32(key.encode()), _PIECE_BYTES // tensor.dtype.itemsize
    for piece in ranges.aligned_pieces(range(math.prod(tensor.shape)), length, getattr(tensor, "grain", 1)):
        checksum = zlib.crc32(bytes_of(tensor, piece), checksum)
    return checksum
