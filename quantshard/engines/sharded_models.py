"""Remembers the quantized models that are sharded, for as long as they live."""

import gc
import weakref

from torch import nn
from torch.distributed import ProcessGroup

from quantshard.engines.sharding import load_group_of

_teams: "weakref.WeakKeyDictionary[nn.Module, ProcessGroup | None]" = weakref.WeakKeyDictionary()


def register_sharded_model(model: nn.Module, load_group: ProcessGroup | None = None) -> None:
    """`team` has the ranks that loaded it, if not all did."""
    _teams.setdefault(model, load_group)


def load_group_of_model(model: nn.Module) -> ProcessGroup | None:
    """The ranks that loaded this model, or a part of it, if not all did. An engine may have taken it since."""
    return next(filter(None, map(_teams.get, model.modules())), None) or load_group_of(model.parameters())


def any_sharded_model() -> bool:
    if _teams:
        gc.collect()  # A model has reference cycles.
    return bool(_teams)
