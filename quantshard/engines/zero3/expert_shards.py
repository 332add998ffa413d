"""Expert parallelism under ZeRO-3: the coordinator passes over the stacks, and their partitions are read in place."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantshard import ranges
from quantshard.engines.experts import rules
from quantshard.engines.experts.shards import ExpertShards, Slot, forget_copies
from quantshard.engines.zero3 import prefetch

_KEPT_BY = "_never_fetched_for"
"""An attribute of a parameter that the coordinator passes over. Its value is the model that owns it."""


def is_fetched(parameter: nn.Parameter) -> bool:
    """Whether the coordinator gathers this parameter for the modules that use it."""
    return _KEPT_BY not in vars(parameter)


def only_fetched(named: Iterable[tuple[str, nn.Parameter]]) -> Iterator[tuple[str, nn.Parameter]]:
    return (pair for pair in named if _KEPT_BY not in vars(pair[1]))


def note_update(parameters: Iterable[nn.Parameter]) -> None:
    """Handle new values in the partitions of these parameters."""
    for model in {vars(each)[_KEPT_BY] for each in parameters if not is_fetched(each)}:
        forget_copies(model)


def _parameter(slot: Slot) -> Any:
    return slot[0]._parameters.get(slot[1])  # In a forward pass, indexing would gather it.


class Zero3Shards(ExpertShards):
    """The parameters that a `DeepSpeedZeRoOffload` has partitioned."""

    replicas = None

    def __init__(self, offload: Any) -> None:
        self._offload, self.group = offload, next(offload.module.parameters()).ds_process_group

    def sharded_experts(self, model: nn.Module) -> list[nn.Module]:
        return rules.expert_modules(model) if self.group.size() > 1 else []

    def obstacle(self, slots: Sequence[Slot]) -> str | None:
        if self._offload.offload_device:
            return rules.OFFLOADED
        for parameter in map(_parameter, slots):
            is_cut_for_group = parameter.ds_tensor.ds_numel == ranges.ceil_div(parameter.ds_numel, self.group.size())
            if (
                parameter.ds_zero_param_process_group
                or parameter.ds_process_group != self.group
                or not is_cut_for_group
            ):
                return rules.IN_SUBGROUPS
            if parameter.ds_persist:
                return rules.PERSISTENT
        return None

    def shard(self, slot: Slot) -> Tensor:
        return _parameter(slot).ds_tensor

    def is_gathered(self, slot: Slot) -> bool:
        return bool(_parameter(slot).ds_status.name == "AVAILABLE")

    def runs_gathered(self, module: nn.Module) -> bool:
        """Not in training, since `GatheredParameters` may have ended by the time of the backward pass."""
        is_training = module.training and torch.is_grad_enabled()
        return not is_training and all(self.is_gathered((module, each.name)) for each in rules.stacks_of(module))

    def stop_gathering(self, slots: Sequence[Slot]) -> None:
        for coordinator in prefetch.coordinators(self._offload):
            if coordinator.is_complete_trace():  # Passes on a gathered model have recorded it, with the stacks.
                coordinator._invalidate_trace()
        for slot in slots:
            vars(_parameter(slot))[_KEPT_BY] = self._offload.module
