"""A multimodal model's towers under ZeRO-3. While they are held, the coordinator never hears of them."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from quantshard.distributed import own_device
from quantshard.engines.towers.layout import Layout
from quantshard.engines.towers.passes import HeldTowers
from quantshard.engines.zero3 import byte_gather, expert_shards, prefetch
from quantshard.patching import Proceed

_HOLDER = -1
"""Stands among the ids of the modules that hold a parameter gathered."""


class Zero3Towers(HeldTowers):
    """The towers of the model that a `DeepSpeedZeRoOffload` has hooked."""

    def __init__(self, layout: Layout, offload: Any) -> None:
        super().__init__(layout)
        self._offload, self.device = offload, own_device()
        self._group = next(offload.module.parameters()).ds_process_group
        self._backward = ExitStack()
        self._is_in_backward = self._is_held_in_backward = False
        self._trained: dict[nn.Parameter, None] = {}
        self._deferred: dict[nn.Parameter, None] = {}
        if offload.offload_device == "nvme":
            self.obstacle = "parameters on NVMe cannot stay gathered for a pass. Offload them to the CPU instead."
        elif getattr(offload, "zenflow", False):
            self.obstacle = "ZenFlow needs its hooks on every module. Turn it off."

    def groups(self) -> list[dist.ProcessGroup]:
        return [self._group]

    def is_model_gathered(self) -> bool:
        return not any(map(_is_missing, self._offload.module.parameters()))

    @contextmanager
    def held(self) -> Iterator[None]:
        keys = {handle.id for handle in (*self._offload.forward_hooks, *self._offload.backward_hooks)}
        tables = [
            each for module in self.layout.modules() for each in (module._forward_pre_hooks, module._forward_hooks)
        ]
        hooks = [(table, key, table[key]) for table in tables for key in keys.intersection(table)]
        with self._gathered(self.layout.parameters()):
            for table, key, _ in hooks:
                table[key] = _rest
            try:
                yield
            finally:
                for table, key, hook in hooks:
                    if key in table:
                        table[key] = hook

    @contextmanager
    def _gathered(self, parameters: Sequence[nn.Parameter]) -> Iterator[None]:
        parameters = [each for each in parameters if hasattr(each, "ds_id") and expert_shards.is_fetched(each)]
        parameters = [each for each in parameters if _HOLDER not in each.ds_active_sub_modules]
        missing = list(filter(_is_missing, parameters))
        prefetch.wait_for(self._offload, missing)
        if byte_gather.can_gather(missing):
            byte_gather.gather_now(missing)
        else:
            for parameter in missing:
                parameter.all_gather()
        for parameter in parameters:
            parameter.ds_active_sub_modules.add(_HOLDER)
        try:
            yield
        finally:
            for parameter in parameters:
                parameter.ds_active_sub_modules.discard(_HOLDER)
            for parameter in missing:
                if not (parameter.ds_persist or parameter.ds_active_sub_modules):
                    (byte_gather.release if byte_gather.can_gather([parameter]) else _partition)(parameter)

    def defer_gradients_of(self, optimizer: Any) -> None:
        """Have ZeRO-3's optimizer reduce the towers' gradients after all others, in the model's order."""
        own = {parameter for group in optimizer.fp16_groups for parameter in group}
        self._trained = dict.fromkeys(each for each in self.layout.parameters() if each in own)
        self._reduce = optimizer.reduce_ready_partitions_and_remove_grads
        # Older releases would apply an unused parameter's last gradient again.
        self._needs_zeros = not hasattr(optimizer, "_fill_missing_grad_partitions")
        optimizer.reduce_ready_partitions_and_remove_grads = self._reduce_unless_deferred
        optimizer.independent_gradient_partition_epilogue = functools.partial(
            self._reduce_before, optimizer.independent_gradient_partition_epilogue
        )

    def begin_backward(self, is_held: bool) -> None:
        if not self._is_in_backward:
            self._is_in_backward = True
            torch.autograd.Variable._execution_engine.queue_callback(self._finish_backward)
        if self._trained and (is_held or self._needs_zeros):
            self._deferred = self._trained
        if is_held and not self._is_held_in_backward:
            self._is_held_in_backward = True
            self._backward.enter_context(self.held())

    def _finish_backward(self) -> None:
        self._reduce_deferred()
        self.abandon_backward()

    def abandon_backward(self) -> None:
        self._is_in_backward = self._is_held_in_backward = False
        self._deferred = {}
        self._backward.close()

    def _reduce_unless_deferred(self, parameter: nn.Parameter) -> None:
        if parameter not in self._deferred:
            self._reduce(parameter)

    def _reduce_before(self, epilogue: Proceed) -> object:
        self._reduce_deferred()
        return epilogue()

    def _reduce_deferred(self) -> None:
        deferred, self._deferred = [each for each in self._deferred if each.requires_grad], {}
        with self._gathered(deferred):  # A gradient must have its parameter's shape.
            for parameter in deferred:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                self._reduce(parameter)


def _is_missing(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_id") and parameter.ds_status.name != "AVAILABLE"


def _partition(parameter: nn.Parameter) -> None:
    parameter.partition()


def _rest(*args: object) -> None:
    """Takes the place of one of DeepSpeed's hooks."""


vars(_rest)["is_idle"] = lambda: True  # A fused LoRA layer need not call the parts that have it.
