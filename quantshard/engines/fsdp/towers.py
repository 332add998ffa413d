"""A multimodal model's towers under FSDP. While FSDP2 holds them, their units neither reshard nor reduce."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from quantshard.engines.fsdp import fsdp2
from quantshard.engines.towers import media
from quantshard.engines.towers.layout import Layout
from quantshard.engines.towers.passes import HeldTowers, Towers
from quantshard.patching import Proceed, patcher

FINAL_CALLBACK = "_root_post_backward_final_callback"


class Fsdp2Towers(HeldTowers):
    """The towers below `root`, the `FSDPState` of the outermost module that `fully_shard` has been given."""

    def __init__(self, layout: Layout, root: Any) -> None:
        super().__init__(layout)
        self._root, self.device = root, root._device
        self._backward: ExitStack | None = None

    @functools.cached_property
    def _states(self) -> list[Any]:
        """The model's `FSDPState`s. The first use must come after the last `fully_shard`."""
        self._root._lazy_init()
        for state in self._root._state_ctx.all_states:  # Whichever the backward pass reaches first queues its own.
            setattr(state, FINAL_CALLBACK, functools.partial(self._finish_backward, getattr(state, FINAL_CALLBACK)))
        return self._root._state_ctx.all_states

    @functools.cached_property
    def _units(self) -> list[Any]:
        return [unit for state in self._states for unit in fsdp2.units_of(state)]

    @functools.cached_property
    def _tower_states(self) -> list[Any]:
        inside = set(self.layout.modules())
        return [state for state in self._states if inside.issuperset(state._modules)]

    @functools.cached_property
    def _parameters(self) -> dict[Any, list[Any]]:
        """The towers' `FSDPParam`s by unit. A unit such as the root may have others too."""
        owners = {*self.layout.path[:-1], *self.layout.modules()}
        found = {
            unit: [each for each in unit.fsdp_params if each._module_info.module in owners] for unit in self._units
        }
        return {unit: own for unit, own in found.items() if own}

    def groups(self) -> list[dist.ProcessGroup]:
        return self._groups(with_replicas=torch.is_grad_enabled())

    def _groups(self, with_replicas: bool) -> list[dist.ProcessGroup]:
        names = ("shard_process_group", "replicate_process_group")[: 1 + with_replicas]
        mesh_info = next(iter(self._parameters or self._units)).mesh_info
        return [getattr(mesh_info, name) for name in names if hasattr(mesh_info, name)]

    def is_model_gathered(self) -> bool:
        return all(unit.is_unsharded for unit in self._units)

    @contextmanager
    def held(self) -> Iterator[None]:
        with ExitStack() as stack:
            for unit in self._parameters:
                if not unit.is_unsharded:
                    unit.unshard()
                    unit.wait_for_unshard()
                    if self._is_in_tower(unit) or not torch.is_grad_enabled():
                        stack.callback(self._reshard, unit)
            for state in self._tower_states:
                stack.enter_context(
                    patcher.overriding(state, _states_to_forward_prefetch=[], _states_to_backward_prefetch=[])
                )
                for unit in fsdp2.units_of(state):
                    stack.enter_context(patcher.overriding(unit, **_AT_REST))
            yield

    def _is_in_tower(self, unit: Any) -> bool:
        return any(unit in fsdp2.units_of(state) for state in self._tower_states)

    def _reshard(self, unit: Any) -> None:
        if self._backward is None:  # After a backward pass, FSDP2 does it as it reduces the gradients.
            unit.reshard()

    def begin_backward(self, is_held: bool) -> None:
        if is_held and self._backward is None:
            self._backward = ExitStack()
            self._backward.enter_context(self.held())
            for unit in self._parameters:
                self._backward.enter_context(patcher.overriding(unit, post_backward=_nothing))

    def _finish_backward(self, final_callback: Proceed) -> None:
        """FSDP2's last callback reduces the units that are left, in one order, and only the gradients that exist."""
        if self._backward is not None:
            trained = [each for own in self._parameters.values() for each in own if each.sharded_param.requires_grad]
            has = [
                each.unsharded_param.grad is not None or each.unsharded_accumulated_grad is not None
                for each in trained
            ]
            anywhere = media.largest(has, self._groups(with_replicas=True), self.device) if trained else []
            for parameter, is_here, is_anywhere in zip(trained, has, anywhere, strict=True):
                if is_anywhere and not is_here:
                    parameter.unsharded_param.grad = torch.zeros_like(parameter.unsharded_param)
            self._backward.close()
            self._backward = None
        final_callback()

    def abandon_backward(self) -> None:
        stack, self._backward = self._backward, None
        if stack is not None:
            stack.close()


def _nothing(*args: object) -> None:
    pass


_AT_REST = {
    "pre_forward": lambda module, args, kwargs: (args, kwargs),
    "post_forward": lambda module, input, output: output,
    "pre_backward": _nothing,
}


class Fsdp1Towers(Towers):
    """FSDP1 cannot hold towers, so ranks only compare their batches. `root` is the outermost wrapper."""

    obstacle = "FSDP1 needs all ranks to run the same modules. Use FSDP2 or ZeRO-3."

    def __init__(self, layout: Layout, root: nn.Module) -> None:
        super().__init__(layout)
        self._root, self.device = root, root.compute_device

    def groups(self) -> list[dist.ProcessGroup]:
        replicas = vars(self._root).get("_inter_node_pg") if torch.is_grad_enabled() else None
        return [each for each in (self._root.process_group, replicas) if each is not None]

    def is_model_gathered(self) -> bool:
        return bool(self._root.training_state.name == "SUMMON_FULL_PARAMS")
