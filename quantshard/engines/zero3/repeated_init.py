"""Lets a process make several `zero.Init`s, one for each sharded load, where DeepSpeed expects only one."""

import itertools
import os
import weakref
from typing import Any

from quantshard.patching import Hook, Proceed, patcher

SWAPPER = "deepspeed.runtime.swap_tensor.partitioned_param_swapper:AsyncPartitionedParameterSwapper"

_folder_numbers: "weakref.WeakKeyDictionary[object, int]" = weakref.WeakKeyDictionary()


def _create_hpz_group(proceed: Proceed) -> None:
    """Create hpZ's process group only if it does not exist yet."""
    from deepspeed.utils import groups

    if groups._get_zero_param_intra_parallel_group() is None:
        proceed()


def _configure_swapper(proceed: Proceed, self: object, ds_config: Any) -> None:
    """Give each live NVMe swapper its own folder, because a new swapper empties the one that it gets."""
    taken = set(_folder_numbers.values())
    number = _folder_numbers[self] = next(number for number in itertools.count() if number not in taken)
    offload = ds_config.zero_config.offload_param
    path = os.path.join(offload.nvme_path, f"model{number}") if number else offload.nvme_path
    with patcher.overriding(offload, nvme_path=path):
        proceed()


HOOKS = (
    Hook("deepspeed.utils.groups:_create_zero_param_parallel_group", _create_hpz_group),
    Hook(f"{SWAPPER}._configure_aio", _configure_swapper),
)
