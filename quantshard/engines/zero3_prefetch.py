"""Has ZeRO-3's coordinator prefetch whole modules, and wait for each of them once."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn

from quantshard.patch import Proceed

_PRIVATE = "_PartitionedParameterCoordinator__"
GATHER = f"deepspeed.runtime.zero.partitioned_param_coordinator:PartitionedParameterCoordinator.{_PRIVATE}all_gather_params"


def _private(coordinator: object, name: str) -> Any:
    return getattr(coordinator, _PRIVATE + name)


def _coordinator(offload: Any, training: bool) -> object:
    """DeepSpeed 0.14 has one for training and one for evaluation."""
    return getattr(offload, "param_coordinator", None) or offload.get_param_coordinator(training)


def install(offload: Any) -> None:
    for coordinator in (_coordinator(offload, True), _coordinator(offload, False)):
        if (name := f"{_PRIVATE}all_gather_params") not in vars(coordinator):
            setattr(coordinator, name, functools.partial(_finish_module, coordinator, getattr(coordinator, name)))


def _finish_module(coordinator: object, gather: Proceed, parameters: set[nn.Parameter], forward: bool) -> None:
    """A prefetch stops when its bucket is full, and the rest of that module would cost a collective and a wait."""
    if queue := _private(coordinator, "param_queue"):
        step, fetched_for = queue[0].step_id_last_used_at, _private(coordinator, "most_recent_step_id_param_fetched_for")
        if any(fetched_for[each] == step for each in parameters):
            rest = itertools.takewhile(lambda entry: entry.step_id_last_used_at == step, queue)
            whole = {*parameters, *(entry.param for entry in rest)}
            size = sum(each.ds_numel for each in whole if each.ds_status is type(each.ds_status).NOT_AVAILABLE)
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
