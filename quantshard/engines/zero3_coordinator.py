"""Has ZeRO-3's coordinator prefetch whole modules, and spend less of the host's time on each parameter."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn

from quantshard import ledger
from quantshard.engines import zero3_bytes
from quantshard.patch import Proceed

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
    for coordinator in {_coordinator(offload, True), _coordinator(offload, False)}:
        for name, wrapper in (
            (f"{_PRIVATE}all_gather_params", _finish_module),
            (f"{_PRIVATE}release_param", _release),
        ):
            setattr(coordinator, name, functools.partial(wrapper, getattr(coordinator, name), coordinator))


def _finish_module(gather: Proceed, coordinator: object, parameters: set[nn.Parameter], forward: bool) -> None:
    """A prefetch stops when its bucket is full, and the rest of that module would cost a collective and a wait."""
    if queue := _private(coordinator, "param_queue"):
        step, fetched_for = (
            queue[0].step_id_last_used_at,
            _private(coordinator, "most_recent_step_id_param_fetched_for"),
        )
        if any(fetched_for[each] == step for each in parameters):
            rest = itertools.takewhile(lambda entry: entry.step_id_last_used_at == step, queue)
            whole = {*parameters, *(entry.param for entry in rest)}
            size = sum(each.ds_numel for each in whole if zero3_bytes.is_absent(each))
            room = _private(coordinator, "max_n_available_params") - _private(coordinator, "n_available_params")
            if size <= room and not any(each.nvme_swapper for each in parameters):
                parameters = whole
    gather(parameters, forward)


def wait_for(offload: Any, module: nn.Module, parameters: Sequence[nn.Parameter]) -> None:
    """The coordinator records an event for each parameter in flight. It is left one, by which it paces the host."""
    from deepspeed.accelerator import get_accelerator

    coordinator = _coordinator(offload, module.training)
    in_flight = _private(coordinator, "inflight_param_registry").data
    if arriving := [each for each in parameters if each in in_flight][1:]:
        with get_accelerator().stream(_private(coordinator, "allgather_stream")):
            for handle in dict.fromkeys(map(in_flight.pop, arriving)):
                handle.wait()


def _release(release: Proceed, coordinator: object, parameter: nn.Parameter, *free_data: bool) -> None:
    """DeepSpeed's own spends most of its time on messages that it does not print."""
    if "_gathers_bytes" not in vars(parameter) or not all(free_data):
        release(parameter, *free_data)
    elif not parameter.ds_active_sub_modules and zero3_bytes.release(parameter):
        vars(coordinator)[f"{_PRIVATE}n_available_params"] -= parameter.ds_numel


def _release_all(release_all: Proceed, model: nn.Module) -> None:
    """It would walk the model's modules three times."""
    named = list(model.named_parameters())
    with ledger.wrapping(model, "named_parameters", lambda walk, recurse: iter(named)):
        release_all()
