"""Has ZeRO-3's coordinator prefetch whole units, and spend less of the host's time on each parameter."""

import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from quantshard.engines import units
from quantshard.engines.zero3 import byte_gather
from quantshard.patching import patcher
from quantshard.patching.patch import Proceed

_MODULE = "deepspeed.runtime.zero.partitioned_param_coordinator"
_PRIVATE = "_PartitionedParameterCoordinator__"
USED = tuple(
    f"{_MODULE}:PartitionedParameterCoordinator.{_PRIVATE}{name}" for name in ("all_gather_params", "release_param")
)


def _private(coordinator: object, name: str) -> Any:
    return vars(coordinator)[_PRIVATE + name]


def _coordinator(offload: Any, training: bool) -> object:
    """DeepSpeed 0.14 has one for training and one for evaluation."""
    return getattr(offload, "param_coordinator", None) or offload.get_param_coordinator(training)


def install(offload: Any) -> None:
    if "partition_all_parameters" in vars(offload):
        return
    offload.partition_all_parameters = functools.partial(
        _release_all, offload.partition_all_parameters, offload.module
    )
    # Dynamo fails on the wrappers below. DeepSpeed itself keeps only the gathering from it, not the release.
    offload.post_sub_module_forward_function = torch.compiler.disable(offload.post_sub_module_forward_function)
    for coordinator in {_coordinator(offload, True), _coordinator(offload, False)}:
        for name, wrapper in (
            (f"{_PRIVATE}all_gather_params", _by_module),
            (f"{_PRIVATE}release_param", _release),
        ):
            setattr(coordinator, name, functools.partial(wrapper, getattr(coordinator, name), coordinator))


def _by_module(gather: Proceed, coordinator: object, parameters: set[nn.Parameter], forward: bool) -> None:
    """A long prefetch goes module by module: the first is needed soon, and a gather briefly exists twice."""
    step_of = _private(coordinator, "most_recent_step_id_param_fetched_for").__getitem__
    groups = [set(group) for _, group in itertools.groupby(sorted(parameters, key=step_of), step_of)]
    # At the limit of live parameters, each prefetch is the end of one module and the start of the next.
    for group in groups if len(groups) > 2 else [parameters]:
        gather(group, forward)


@contextmanager
def fetching(offload: Any, unit: nn.Module, parameters: Sequence[nn.Parameter], parts: int) -> Iterator[None]:
    """Inside the block the coordinator fetches a unit, and prefetches as far as it would for all of its `parts`.

    So it reaches the limit of live parameters as it does by module, and keeps as many of them for backward.
    """
    coordinator = _coordinator(offload, unit.training)
    _wait_once(coordinator, parameters)
    bucket = _private(coordinator, "prefetch_bucket_sz")
    scaled = bucket and max(bucket * parts, 2 * sum(each.ds_numel for each in parameters))
    setattr(coordinator, f"{_PRIVATE}prefetch_bucket_sz", scaled)
    try:
        yield
    finally:
        setattr(coordinator, f"{_PRIVATE}prefetch_bucket_sz", bucket)


def _wait_once(coordinator: object, parameters: Sequence[nn.Parameter]) -> None:
    """The coordinator records an event for each parameter in flight. It is left one, by which it paces the host.

    The values are copied out on the stream that uses them, so that freeing them takes no event either.
    """
    from deepspeed.accelerator import get_accelerator

    in_flight = _private(coordinator, "inflight_param_registry").data
    arriving = [each for each in parameters if each in in_flight][1:]
    if byte_gather.can_gather(arriving):
        for handle in dict.fromkeys(map(in_flight.pop, arriving)):
            handle.wait()
        if not get_accelerator().resolves_data_dependency():  # The event that paces the host must come after this.
            _private(coordinator, "allgather_stream").wait_stream(get_accelerator().current_stream())


@contextmanager
def releasing(offload: Any, unit: nn.Module, parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """Inside the block the coordinator keeps as much of a unit as fits beside all that comes before its next use.

    By module it finds that out by prefetching between the releases of the parts.
    """
    coordinator = _coordinator(offload, unit.training)
    step_of, before = _private(coordinator, "most_recent_step_id_param_fetched_for"), {}
    room = _room_at_next_use(coordinator, parameters)
    for parameter in reversed(parameters):
        if room > 0 and not parameter.ds_persist:
            before[parameter], step_of[parameter] = step_of[parameter], sys.maxsize
            room -= parameter.ds_numel
    try:
        yield
    finally:
        step_of.update(before)


def _room_at_next_use(coordinator: object, parameters: Sequence[nn.Parameter]) -> int:
    freed = {each.ds_id: each.ds_numel for each in parameters if not each.ds_persist}
    room = _private(coordinator, "max_n_available_params") - _private(coordinator, "n_available_params")
    room, counted = room + sum(freed.values()), set()
    queue = _private(coordinator, "param_queue") if _private(coordinator, "prefetch_bucket_sz") else None
    for parameter in (entry.param for entry in queue or ()):
        if room <= 0 or parameter.ds_id in freed:
            return room
        if parameter.ds_id not in counted and parameter.ds_status.name == "NOT_AVAILABLE":
            counted.add(parameter.ds_id)
            room -= parameter.ds_numel
    return 0


def _release(release: Proceed, coordinator: object, parameter: nn.Parameter, *free_data: bool) -> None:
    """DeepSpeed's own spends most of its time on messages that it does not print."""
    if "_gathers_bytes" not in vars(parameter) or not all(free_data):
        release(parameter, *free_data)
    elif not parameter.ds_active_sub_modules and byte_gather.release(parameter):
        vars(coordinator)[f"{_PRIVATE}n_available_params"] -= parameter.ds_numel


def _release_all(release_all: Proceed, model: nn.Module) -> None:
    """It would walk the model's modules three times."""
    with units.walked_quickly(model):
        named = list(model.named_parameters())
    with patcher.wrapping(model, "named_parameters", lambda walk, recurse: iter(named)):
        release_all()
