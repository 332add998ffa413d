"""Has ZeRO-3's coordinator prefetch by unit, and spend less CPU time on each parameter."""

import functools
import itertools
import operator
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from quantshard.engines import units
from quantshard.engines.zero3 import byte_gather, rules
from quantshard.patching import Proceed, patcher

_MODULE = "deepspeed.runtime.zero.partitioned_param_coordinator"
_PRIVATE = "_PartitionedParameterCoordinator__"
USED = tuple(
    f"{_MODULE}:PartitionedParameterCoordinator.{_PRIVATE}{name}" for name in ("all_gather_params", "release_param")
)

ds_numel = operator.attrgetter("ds_numel")


def _private(coordinator: object, name: str) -> Any:
    """One of the coordinator's name-mangled attributes."""
    return vars(coordinator)[_PRIVATE + name]


def _coordinator(offload: Any, training: bool) -> object:
    """The parameter coordinator. DeepSpeed 0.14 has one for training and one for evaluation."""
    return getattr(offload, "param_coordinator", None) or offload.get_param_coordinator(training)


def coordinators(offload: Any) -> set[Any]:
    return {_coordinator(offload, True), _coordinator(offload, False)}


def install(offload: Any) -> None:
    """Wrap the gathers and releases of a `DeepSpeedZeRoOffload` and its coordinators, once."""
    if "partition_all_parameters" in vars(offload):
        return
    offload.partition_all_parameters = functools.partial(
        _release_all, offload.partition_all_parameters, offload.module
    )
    # Dynamo fails on the wrappers below. DeepSpeed disables it for the gather, but not for the release.
    offload.post_sub_module_forward_function = torch.compiler.disable(offload.post_sub_module_forward_function)
    for coordinator in coordinators(offload):
        for name, wrapper in (
            (f"{_PRIVATE}all_gather_params", _gather_in_groups),
            (f"{_PRIVATE}release_param", _release),
        ):
            setattr(coordinator, name, functools.partial(wrapper, getattr(coordinator, name), coordinator))


def _gather_in_groups(gather: Proceed, coordinator: object, parameters: set[nn.Parameter], forward: bool) -> None:
    """Split one of the coordinator's gathers into the all-gathers that `rules.all_gathers` names."""
    step_of = _private(coordinator, "most_recent_step_id_param_fetched_for").__getitem__
    groups = [set(group) for _, group in itertools.groupby(sorted(parameters, key=step_of), step_of)]
    for group in rules.all_gathers(groups):
        gather(group, forward)


def fetching(
    offload: Any, unit: nn.Module, parameters: Sequence[nn.Parameter], module_count: int, held: int
) -> AbstractContextManager[None]:
    """Inside the block the coordinator fetches a unit, and prefetches as far as `rules.prefetch_size` says.

    `held` is the number of elements that stay gathered for the whole pass. `stage3_max_live_parameters` is raised by
    that much, since they could otherwise use it up and stop all prefetching.
    """
    coordinator = _coordinator(offload, unit.training)
    _wait_once(coordinator, parameters)
    bucket = _private(coordinator, "prefetch_bucket_sz")
    scaled = rules.prefetch_size(bucket, module_count, sum(map(ds_numel, parameters)))
    limit = _private(coordinator, "max_n_available_params")
    settings = {"prefetch_bucket_sz": scaled, "max_n_available_params": limit and limit + held}
    return patcher.overriding(coordinator, **{_PRIVATE + name: value for name, value in settings.items()})


def _wait_once(coordinator: object, parameters: Sequence[nn.Parameter]) -> None:
    """Wait for a unit's prefetched parameters, except one, which is left to the coordinator.

    The coordinator records a device event for each parameter in flight, and one is enough to keep the CPU from running
    ahead. The values are copied out on the stream that uses them, so that freeing them takes no event either.
    """
    from deepspeed.accelerator import get_accelerator

    in_flight = _private(coordinator, "inflight_param_registry").data
    arriving = [each for each in parameters if each in in_flight][1:]
    if byte_gather.can_gather(arriving):
        for handle in dict.fromkeys(map(in_flight.pop, arriving)):
            handle.wait()
        if not get_accelerator().resolves_data_dependency():  # The event that paces the CPU must come after this.
            _private(coordinator, "allgather_stream").wait_stream(get_accelerator().current_stream())


def wait_for(offload: Any, parameters: Sequence[nn.Parameter]) -> None:
    """Finish the prefetches of any of these parameters, for a use that the coordinator does not expect."""
    for coordinator in coordinators(offload):
        in_flight = _private(coordinator, "inflight_param_registry").data
        for parameter in filter(in_flight.__contains__, parameters):
            in_flight.pop(parameter).wait()


@contextmanager
def releasing(offload: Any, unit: nn.Module, parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """Inside the block, releasing a unit leaves gathered what `rules.kept_until_next_use` names.

    When DeepSpeed gathers by module, it gets the same effect by prefetching between the releases of a layer's parts.
    """
    coordinator, missing = _coordinator(offload, unit.training), byte_gather.statuses().NOT_AVAILABLE
    queue = _private(coordinator, "param_queue") if _private(coordinator, "prefetch_bucket_sz") else None
    kept = rules.kept_until_next_use(
        [each for each in parameters if not each.ds_persist],
        _private(coordinator, "max_n_available_params") - _private(coordinator, "n_available_params"),
        map(operator.attrgetter("param"), queue or ()),
        ds_numel,
        lambda each: each.ds_status is missing,
    )
    step_of = _private(coordinator, "most_recent_step_id_param_fetched_for")
    before = {each: step_of[each] for each in kept}
    step_of.update(dict.fromkeys(kept, sys.maxsize))  # The coordinator keeps what it has fetched for a later step.
    try:
        yield
    finally:
        step_of.update(before)


def _release(release: Proceed, coordinator: object, parameter: nn.Parameter, *free_data: bool) -> None:
    """Release one parameter. DeepSpeed's own method spends most of its time on messages that it does not print."""
    if "_gathers_bytes" not in vars(parameter) or not all(free_data):
        release(parameter, *free_data)
    elif not parameter.ds_active_sub_modules and byte_gather.release(parameter):
        vars(coordinator)[f"{_PRIVATE}n_available_params"] -= parameter.ds_numel


def _release_all(release_all: Proceed, model: nn.Module) -> None:
    """Run `partition_all_parameters` with one walk of the model's modules, where it would make three."""
    with units.walked_quickly(model):
        named = list(model.named_parameters())
    with patcher.wrapping(model, "named_parameters", lambda walk, recurse: iter(named)):
        release_all()
