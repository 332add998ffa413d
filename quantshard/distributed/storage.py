"""The memory behind a sharded tensor and all of its views."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantshard.distributed.shard import Shard, all_gather_range

_READ = "read a sharded parameter"


@dataclass(eq=False)
class Storage:
    """Like torch's own storage, but its `content` is either this rank's shard or all `nbytes` bytes."""

    content: Shard | torch.UntypedStorage
    nbytes: int
    is_packed: bool = False

    @staticmethod
    def of(full: Tensor) -> "Storage":
        """The storage of an unsharded tensor."""
        return Storage(full.untyped_storage(), full.untyped_storage().nbytes())

    def fills(self, view: Tensor) -> bool:
        """Whether `view` covers all of these bytes, in order."""
        return bool(view.nbytes == self.nbytes and not view.storage_offset() and view.is_contiguous())

    def layout_of(self, view: Tensor) -> Tensor:
        """A meta tensor with `view`'s shape, strides and offset, on which to work out further views."""
        flat = torch.empty(self.nbytes // view.itemsize, dtype=view.dtype, device="meta")
        return flat.as_strided(view.shape, view.stride(), view.storage_offset())

    @torch.inference_mode(False)  # The result may become a parameter that is trained later.
    def read(self, view: Tensor) -> Tensor:
        """A plain tensor with `view`'s values. If the content is a shard, all ranks must call this, and get a copy."""
        storage, first = self.content, view.storage_offset()
        if isinstance(storage, Shard):
            extent = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
            wanted = range(first * view.itemsize, (first + max(extent, 0)) * view.itemsize)
            start, data = all_gather_range(storage, wanted, _READ)
            storage, first = data.untyped_storage(), first - start // view.itemsize
        return torch.empty(0, dtype=view.dtype, device=storage.device).set_(storage, first, view.shape, view.stride())
