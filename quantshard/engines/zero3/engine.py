"""DeepSpeed's ZeRO-3, which takes a load's shards as its partitions when its engine starts.

Until then a sharded parameter imitates one of ZeRO-3's, as far as `GatheredParameters` and scripts need.
"""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from quantshard import errors
from quantshard.distributed import (
    Placement,
    Shard,
    ShardedParameter,
    ShardGroup,
    barrier,
    is_shard,
    local_shard,
    materialize,
    own_device,
    reinterpret_as,
    set_full_data,
)
from quantshard.engines.base import Engine
from quantshard.engines.sharding import scale_tensors, scales_of, unshard, with_scales
from quantshard.engines.zero3 import partitions, sharded_scales
from quantshard.formats import Format, is_packed
from quantshard.patching import patcher

ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
CONFIGURE_MODEL = f"{ENGINE}._configure_distributed_model"
PARTITIONING = "deepspeed.runtime.zero.partition_parameters"
OFFLOAD = "deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload"
OPTIMIZER = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
NO_AUTOTP = (
    "DeepSpeed's tensor parallelism cannot split quantized weights. Take tensor_parallel out of its config: ZeRO-3 "
    "alone shards the model."
)
_PARTITION = "partition a parameter"
_LOSSY_OPTIONS = (
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "stage3_use_all_reduce_for_fetch_params",
    "use_all_reduce_for_fetch_params",
)

_provisional_ids = itertools.count(-1, -1)


@dataclass(frozen=True)
class _Group(ShardGroup):
    """The ranks of a `zero.Init`."""

    init: Any = None
    """The `zero.Init` that will partition these shards."""

    def claim(self, parameter: ShardedParameter, name: str) -> object:
        """Look up an attribute on a copy of a loaded parameter, which gets its `_Claim` at the first `ds_` name.

        One rank may make a copy alone, so the copy's id is provisional, and negative.
        """
        if not name.startswith("ds_"):
            return object.__getattribute__(parameter, name)
        parameter.engine_attribute = _Claim(self, next(_provisional_ids))
        return getattr(parameter, name)


class Zero3(Engine):
    """ZeRO-3, as transformers' `HfDeepSpeedConfig` configures it."""

    name = "ZeRO-3"

    def is_configured(self) -> bool:
        from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

        return bool(is_deepspeed_zero3_enabled())

    def unsupported_reason(self, quant_format: Format, device_map: object) -> str | None:
        if int((_config().get("tensor_parallel") or {}).get("autotp_size", 0)) > 1:
            raise errors.UnsupportedSetupError(NO_AUTOTP)
        refuse_mics_on_a_gpu(settings := _config().get("zero_optimization", {}))
        if int(settings.get("mics_shard_size", 0)) > 0:
            return "with MiCS every rank loads the whole model. Use zero_hpz_partition_size instead."
        if not dist.is_initialized():
            return "the ranks have no process group yet. Call deepspeed.init_distributed() before from_pretrained."
        return None

    def open_group(self) -> ShardGroup:
        import deepspeed

        refuse_lossy_options(_config().get("zero_optimization", {}))
        # Given a module, Init also switches to the linear layer that does not keep gathered weights for backward.
        init = deepspeed.zero.Init(module=nn.Module(), config_dict_or_path=_config())
        device = init.local_device if init.local_device.type != "cpu" else torch.device("cpu")
        home = device if init.remote_device == init.local_device else torch.device("cpu")
        return _Group(init.rank, init.dp_world_size, device, home, init=init)

    def announce(self, parameters: Sequence[ShardedParameter], group: Any) -> None:
        for parameter in parameters:
            parameter.engine_attribute = _Claim(group, type(group.init).param_id)
            type(group.init).param_id += 2  # The second id is for its scales.


ZERO3 = Zero3()


def is_in_use() -> bool:
    """Whether this job uses ZeRO-3. `accelerate launch` says so before the script has configured anything."""
    launched = os.getenv("ACCELERATE_USE_DEEPSPEED", "").lower(), os.getenv("ACCELERATE_DEEPSPEED_ZERO_STAGE")
    return ZERO3.is_configured() or launched == ("true", "3")


def _config() -> dict[str, Any]:
    from transformers.integrations.deepspeed import deepspeed_config

    return deepspeed_config()


def refuse_lossy_options(settings: Mapping[str, object]) -> None:
    """Refuse the options of `zero_optimization` that round or sum what they send, which corrupts packed bytes."""
    for option in filter(settings.get, _LOSSY_OPTIONS):
        raise errors.UnsupportedSetupError(f"zero_optimization.{option} would corrupt packed weights. Turn it off.")


def refuse_mics_on_a_gpu(settings: Mapping[str, Any]) -> None:
    if int(settings.get("mics_shard_size", 0)) > 0 and own_device().type != "cpu":
        raise errors.UnsupportedSetupError(
            "On a GPU, MiCS gives a quantized model a NaN loss. Replace zero_optimization.mics_shard_size with "
            "zero_hpz_partition_size."
        )


@dataclass(eq=False)
class _Claim:
    """Provides ZeRO-3's attributes (`ds_id`, `all_gather`, ...) for a parameter that the engine has yet to take."""

    group: _Group
    ds_id: int
    reshard: Callable[[nn.Parameter], None] | None = None
    """Inside `GatheredParameters`, the function that shards the parameter again."""
    is_withdrawn: bool = False

    def __call__(self, parameter: ShardedParameter, name: str) -> object:
        from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

        if not name.startswith(
            "ds_status" if self.is_withdrawn else ("ds_", "all_gather", "partition", "is_gathered_by_script")
        ):
            return object.__getattribute__(parameter, name)
        if not patcher.is_applied("zero3_partition_on_load"):  # Nothing would tell us when the engine starts.
            adopt([parameter])
            return getattr(parameter, name)
        if name == "ds_tensor":
            return partitions.as_partition(
                (local_shard(parameter) or Placement(self.group).shard_of(parameter.data)).local
            )
        attributes = {
            "ds_id": self.ds_id,
            "ds_shape": parameter.shape,
            "ds_numel": parameter.numel(),
            "ds_status": ZeroParamStatus.NOT_AVAILABLE if is_shard(parameter) else ZeroParamStatus.AVAILABLE,
            "ds_persist": False,
            "ds_process_group": self.group.init.ds_process_group,
            "partition_numel": functools.partial(self.group.chunk_length, parameter.shape),
            "all_gather": lambda param_list=None, **options: _unshard_all(param_list or [parameter]),
            "partition": lambda param_list=None, **options: _reshard_all(param_list or [parameter], **options),
            "is_gathered_by_script": self.reshard is not None,
        }
        return attributes[name] if name in attributes else object.__getattribute__(parameter, name)


def _unshard_all(parameters: list[nn.Parameter]) -> None:
    """A claimed parameter's `all_gather`. The list may also have parameters that ZeRO-3 has partitioned."""
    for parameter in parameters:
        if (claim := vars(parameter).get("engine_attribute")) is None:
            parameter.all_gather()
        elif claim.reshard is None:
            claim.reshard = unshard(parameter, "gather a sharded parameter")


def _reshard_all(parameters: list[nn.Parameter], **options: object) -> None:
    """A claimed parameter's `partition`.

    It always keeps edits. After a stock load `GatheredParameters` does nothing, so scripts edit without
    `modifier_rank`.
    """
    for parameter in parameters:
        if (claim := vars(parameter).get("engine_attribute")) is None:
            parameter.partition(**options)
        elif claim.reshard:
            claim.reshard(parameter)
            claim.reshard = None


@contextmanager
def as_integers(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Inside the block, packed weights that are stored as floats are uint8, which DeepSpeed's casts skip."""
    storage = {each: each.dtype for each in parameters if is_packed(each) and each.is_floating_point()}
    for weight in storage:
        weight.data = weight.data.view(torch.uint8)
    try:
        yield
    finally:
        for weight, dtype in storage.items():
            weight.data = weight.data.view(dtype) if weight.numel() else weight.data.new_empty(0, dtype=dtype)


def withdraw_claims(parameters: Iterable[nn.Parameter]) -> None:
    """Hide ZeRO-3's attributes, so that the engine casts these parameters as it does after a stock load.

    Only `ds_status` stays, which keeps the engine from broadcasting shards.
    """
    for parameter in parameters:
        if hasattr(parameter, "ds_id"):
            parameter.engine_attribute.is_withdrawn = True


def adopt(parameters: Iterable[nn.Parameter]) -> None:
    """Turn shards into ZeRO-3's partitions. Any other parameter becomes a plain one, for DeepSpeed to partition."""
    for parameter in parameters:
        claim, shard = vars(parameter).get("engine_attribute"), local_shard(parameter)
        if shard and isinstance(shard.group, _Group) and shard.fits_group:
            counter, next_id = type(shard.group.init), shard.group.init.param_id
            counter.param_id = claim.ds_id if claim and claim.ds_id >= 0 else next_id
            _partition(shard.group.init, parameter, shard)
            counter.param_id = max(next_id, counter.param_id)
        else:
            materialize(with_scales([parameter]), _PARTITION)


def _partition(init: Any, parameter: nn.Parameter, shard: Shard) -> None:
    """Make a parameter and its scales ZeRO-3 parameters, with this rank's shards as their partitions."""
    if init.param_swapper is not None or init.zero_param_process_group is not None:
        # DeepSpeed itself lays out NVMe and hpZ partitions, from one full tensor at a time.
        materialize(with_scales([parameter]), _PARTITION)
        barrier(_PARTITION)
        init._zero_init_param(parameter)
        return
    set_full_data(parameter, shard.local.new_empty((), device=shard.group.device).expand(shard.shape))
    partitions.install(init, parameter, shard.local.detach())
    if (scales := scales_of(parameter)) and (own_scales := local_shard(scales.tensor)):
        own = reinterpret_as(own_scales.local, parameter.dtype)
        full_size = own.new_empty((), device=shard.group.device).expand(len(own) * shard.group.size)
        partitions.install(init, sharded_scales.attach(parameter, scales, full_size), own)
    materialize(scale_tensors([parameter]), _PARTITION)
    sharded_scales.carry_along(init, parameter)
