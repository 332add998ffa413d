"""Remembers the quantized models that are sharded, for as long as they live."""

import gc
import weakref

from torch import nn
from torch.distributed import ProcessGroup

from quantshard.engines.sharding import load_group_of

_load_groups: "weakref.WeakKeyDictionary[nn.Module, ProcessGroup | None]" = weakref.WeakKeyDictionary()


def register_sharded_model(model: nn.Module, load_group: ProcessGroup | None = None) -> None:
    """Remember a sharded model. `load_group` has the ranks that loaded it, or is None if all did."""
    _load_groups.setdefault(model, load_group)


def load_group_of_model(model: nn.Module) -> ProcessGroup | None:
    """The process group that loaded this model or a part of it, or None if all ranks did."""
    return next(filter(None, map(_load_groups.get, model.modules())), None) or load_group_of(model.parameters())


def any_sharded_model() -> bool:
    """Whether a sharded model is still alive in this process."""
    if _load_groups:
        gc.collect()  # A model has reference cycles.
    return bool(_load_groups)
