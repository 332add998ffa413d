"""The memory behind a sharded tensor and all its views: a share, or the whole."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantshard.distributed.shard import Shard, all_gather_range

_READ = "read a sharded parameter"


@dataclass(eq=False)
class Values:
    content: Shard | torch.UntypedStorage
    nbytes: int
    is_packed: bool = False

    @staticmethod
    def of(whole: Tensor) -> "Values":
        return Values(whole.untyped_storage(), whole.untyped_storage().nbytes())

    def fills(self, view: Tensor) -> bool:
        """Whether `view` is all of these bytes, in order."""
        return bool(view.nbytes == self.nbytes and not view.storage_offset() and view.is_contiguous())

    def layout_of(self, view: Tensor) -> Tensor:
        flat = torch.empty(self.nbytes // view.itemsize, dtype=view.dtype, device="meta")
        return flat.as_strided(view.shape, view.stride(), view.storage_offset())

    @torch.inference_mode(False)  # A parameter outlives such a block, and may be trained.
    def read(self, view: Tensor) -> Tensor:
        """An ordinary tensor with `view`'s layout: on the whole itself, or on a copy that all ranks gather."""
        storage, first = self.content, view.storage_offset()
        if isinstance(storage, Shard):
            extent = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
            wanted = range(first * view.itemsize, (first + max(extent, 0)) * view.itemsize)
            start, data = all_gather_range(storage, wanted, _READ)
            storage, first = data.untyped_storage(), first - start // view.itemsize
        return torch.empty(0, dtype=view.dtype, device=storage.device).set_(storage, first, view.shape, view.stride())
