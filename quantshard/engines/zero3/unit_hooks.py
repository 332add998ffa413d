"""Has ZeRO-3's coordinator fetch and release a unit, usually a layer, as one module.

A unit's parameters become its external parameters, and the hooks inside it do nothing while it holds them. DeepSpeed's
leaf modules cannot do this job: their parts cannot be called alone, and they fail when called twice before a backward
pass.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from quantshard.engines import units
from quantshard.engines.zero3 import expert_shards, prefetch, rules
from quantshard.errors import UnsupportedSetupError
from quantshard.nn import quantized_weights
from quantshard.patching import patcher

ModuleHook = Callable[..., Any]

_USE_INPUT_ONCE = (nn.Linear, nn.Identity, nn.Dropout, nn.SiLU)


def choose(model: nn.Module, limit: int) -> list[nn.Module]:
    """The units of a partitioned model, by `rules.choose_units`, around leaf modules and DeepSpeed's own units."""
    hooked, taken = set(_with_hooks(model)), {part for unit in _native_units(model) for part in unit.modules()}
    taken |= {each for each in model.modules() if is_leaf(each) and not vars(each).get("_leaf_by_default")}
    found = rules.choose_units(
        model, limit, prefetch.ds_numel, lambda module: is_leaf(module) or not taken.isdisjoint(module.modules())
    )
    return [unit for unit in found if unit in hooked]


def refuse_experts_by_module(model: nn.Module, cause: str) -> None:
    """Refuse a list of experts where `cause` rules out units, unless it is inside a leaf module."""
    if set(units.routed_experts(model)) & set(_with_hooks(model)):
        raise UnsupportedSetupError(
            f"With {cause}, ZeRO-3 gathers each expert by itself, so the job would hang once ranks take different "
            "experts. Turn that off, or name the class that holds the experts in zero_optimization.leaf_module."
        )


def _native_units(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that have all their parameters as external ones, as in a DeepSpeed that gathers by layer."""
    for module in model.modules():
        # A ParamWrapper's external parameters come from `param_wrappers`.
        if (external := vars(module).get("_external_params")) and type(module).__name__ != "ParamWrapper":
            own = list(module.parameters())
            if own and all(id(each) in external and "_in_unit" not in vars(each) for each in own):
                yield module


def mark_native_hooks(offload: Any) -> None:
    """Tell fused LoRA layers that the hooks inside DeepSpeed's own units are idle while those are gathered."""
    keys = {handle.id for handle in offload.forward_hooks}
    for unit in _native_units(offload.module):
        is_gathered = functools.partial(next(unit.parameters()).ds_active_sub_modules.__contains__, unit.ds_id)
        for hooks in (each for part in unit.modules() for each in _hooks_of(part)):
            for key in keys.intersection(hooks):
                vars(hooks[key])["is_idle"] = is_gathered


def is_leaf(module: nn.Module) -> bool:
    """Whether this is one of DeepSpeed's leaf modules, which it gathers as one."""
    return bool(vars(module).get("_z3_leaf"))


def _with_hooks(module: nn.Module) -> Iterator[nn.Module]:
    """The module and those below it that DeepSpeed hooks, which leaves out what is inside a leaf module."""
    yield module
    for child in () if is_leaf(module) else module.children():
        yield from _with_hooks(child)


def install(offload: Any, modules: list[nn.Module]) -> None:
    """Make each of `modules` a unit. `offload` is the `DeepSpeedZeRoOffload` that has just hooked the model."""
    keys = {handle.id for handle in (*offload.forward_hooks, *offload.backward_hooks)}
    backward = _Backward(offload)
    inside = {part for module in modules for part in module.modules()}
    outer = [
        each for each in _with_hooks(offload.module) if each not in inside and not inside.isdisjoint(each.modules())
    ]
    for module in modules:
        unit = _Unit(module, backward, outer)
        for parameter in module.parameters():
            module._external_params[id(parameter)] = parameter
            parameter._in_unit = True
        for part in set(_with_hooks(module)):
            places = [(hooks, [key for key in hooks if key in keys]) for hooks in _hooks_of(part)]
            if all(len(found) == 2 for _, found in places):  # Otherwise an earlier unit has this part too.
                new = unit.hooks_for(part, *(hooks[key] for hooks, found in places for key in found))
                for (hooks, (first, second)), hook in zip(places, new, strict=True):
                    hooks[first] = hook  # The same key keeps its order, and DeepSpeed's handle removes it.
                    for key in [second] if hook else [first, second]:
                        del hooks[key]
    for module in [*modules, *_native_units(offload.module)]:
        # A leaf module reduces its gradients together by itself.
        offload.forward_hooks += units.reach_all_experts(
            module, list(filter(units.is_expert_list, _with_hooks(module)))
        )


def _hooks_of(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks


@dataclass
class _Backward:
    """Tracks the unit that the backward pass is in, and gathers and releases it.

    Autograd finishes a module before it turns to an earlier one, so a unit is done when the next one begins. It is
    released sooner when an input gets its gradient, but inputs may be keywords or need none.
    """

    offload: Any
    unit: "_Unit | None" = None

    def begin(self, unit: "_Unit") -> None:
        self.end()
        with unit.fetching():
            self.offload.pre_sub_module_backward_function(unit.module)
        self.unit = unit
        torch.autograd.Variable._execution_engine.queue_callback(self.end)

    def end(self) -> None:
        unit, self.unit = self.unit, None
        if unit and unit.id in unit.holders:
            self.offload.post_sub_module_backward_function(unit.module)


class _Unit:
    """The hooks and state of one unit. `outer` has the modules that contain units."""

    def __init__(self, module: nn.Module, backward: _Backward, outer: list[nn.Module]) -> None:
        self.module, self.backward, self._parameters = module, backward, list(module.parameters())
        self._outer = outer
        self.id = vars(module).get("ds_id", vars(module).get("id"))  # Renamed in DeepSpeed 0.16.4.
        stacks = {each.tensor for each in quantized_weights(module) if each.is_stack}  # They may never be fetched.
        self.holders: set[int] = min(self._parameters, key=stacks.__contains__).ds_active_sub_modules
        """The ids of the modules that hold the unit's parameters gathered. DeepSpeed keeps it up to date."""
        self.is_in_forward = False
        self._has_stacks, self._module_count = bool(stacks), len(list(module.modules()))

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The parameters that the coordinator fetches for this unit."""
        return list(filter(expert_shards.is_fetched, self._parameters)) if self._has_stacks else self._parameters

    def fetching(self) -> AbstractContextManager[None]:
        # Liger's loss reads the head's weight itself, which makes that an external parameter of the whole model.
        external = {each for module in self._outer for each in vars(module).get("_external_params", {}).values()}
        held = sum(each.ds_numel for each in external if each.ds_active_sub_modules)
        return prefetch.fetching(self.backward.offload, self.module, self.parameters, self._module_count, held)

    def is_recomputing(self) -> bool:
        """Whether gradient checkpointing is running this unit again, already gathered, in the backward pass."""
        return self.backward.unit is self and self.id in self.holders and _is_in_backward()

    def hooks_for(
        self,
        part: nn.Module,
        fetch: ModuleHook,
        mark_inputs: ModuleHook,
        release: ModuleHook,
        mark_outputs: ModuleHook,
    ) -> tuple[ModuleHook | None, ModuleHook | None]:
        """The pre-hook and the forward hook that replace DeepSpeed's four on the unit, or on a part of it.

        A part that is called while the unit is not gathered falls back to DeepSpeed's hooks.
        """
        # Grouping costs host time, and only serves to keep DeepSpeed's last bits, which a fused LoRA layer changes.
        groups_gradients = not (isinstance(part, _USE_INPUT_ONCE) or patcher.is_applied("fused_lora"))
        if part is self.module:
            return self._own_hooks(fetch, release)
        if next(part.parameters(), None) is None:
            return _group_gradients if groups_gradients else None, None
        # A loss may reach a part without passing through the unit's output.
        is_watched = bool(is_leaf(part) or part._parameters or units.is_adapted(part))

        def before(module: nn.Module, args: tuple[object, ...]) -> object:
            if self.id in self.holders:
                return _group_gradients(module, args) if groups_gradients else None
            fetch(module, args)
            return mark_inputs(module, args)

        def after(module: nn.Module, args: object, output: object) -> object:
            if self.id in self.holders:
                if is_watched:
                    self.watch(output)
                return None
            release(module, args, output)
            return mark_outputs(module, args, output)

        for hook in (before, after):  # A fused LoRA layer need not call its parts while the unit is gathered.
            vars(hook)["is_idle"] = functools.partial(self.holders.__contains__, self.id)
        return before, after

    def _own_hooks(self, fetch: ModuleHook, release: ModuleHook) -> tuple[ModuleHook, ModuleHook]:
        """The two hooks for the unit's own module, which fetch and release all its parameters."""

        def before(module: nn.Module, args: tuple[object, ...]) -> object:
            if not self.is_recomputing():
                with self.fetching():
                    fetch(module, args)
                self.is_in_forward = not _is_in_backward()
            grouped = _group_gradients(module, args)
            for new, old in zip(grouped, args, strict=True):
                if new is not old:
                    new.grad_fn.register_prehook(self._after_backward)
            return grouped

        def after(module: nn.Module, args: object, output: object) -> None:
            if not self.is_recomputing():
                self.is_in_forward = False
                with prefetch.releasing(self.backward.offload, module, self.parameters):
                    release(module, args, output)
                self.watch(output)

        return torch.compiler.disable(before), torch.compiler.disable(after)

    def watch(self, output: object) -> None:
        """Have the unit gathered when the backward pass reaches any tensor in `output`."""
        if torch.compiler.is_compiling():
            return _watch_eagerly(self, output)
        if not self.is_recomputing():
            for tensor in [output] if isinstance(output, Tensor) else pytree.tree_leaves(output):
                if node := getattr(tensor, "grad_fn", None):
                    node.register_prehook(self._before_backward)

    def _before_backward(self, gradients: object) -> None:
        if not (self.id in self.holders and (self.backward.unit is self or self.is_in_forward)):
            self.backward.begin(self)

    def _after_backward(self, gradients: object) -> None:
        if self.backward.unit is self:
            self.backward.end()


_watch_eagerly = torch.compiler.disable(_Unit.watch)


def _group_gradients(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replace each input with a view, so that the module's gradients for it are summed before they meet others.

    DeepSpeed's hook sums in that order too, so the results keep their bits.
    """
    if not torch.is_grad_enabled():
        return args
    return tuple([each.view_as(each) if type(each) is Tensor and each.requires_grad else each for each in args])


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
