"""Has ZeRO-3's coordinator fetch and release a unit as one module.

A unit's parameters become its external parameters, and the hooks inside it rest while it holds them. DeepSpeed's own
leaf modules do not serve: their parts cannot be called alone, and they fail when called twice before a backward pass.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.hooks import RemovableHandle

from quantshard.engines import units
from quantshard.engines.zero3 import prefetch
from quantshard.errors import UnsupportedSetupError
from quantshard.nn import quantized_weights

ModuleHook = Callable[..., Any]

_USE_INPUT_ONCE = (nn.Linear, nn.Identity, nn.Dropout, nn.SiLU)


def choose(model: nn.Module, limit: int) -> list[nn.Module]:
    """Each layer, or its parts where it has a leaf module of the user's or more than `limit` elements."""

    def can_be_unit(module: nn.Module) -> bool:
        if is_leaf(module) or any(_is_users_leaf(each) or each in taken for each in module.modules()):
            return False
        # A stack of experts cannot be split, and by itself it would be gathered once more for recomputation.
        stacks = sum(stack.tensor.ds_numel for stack in quantized_weights(module) if stack.is_stack)
        fits = not limit or sum(parameter.ds_numel for parameter in module.parameters()) - stacks <= limit
        return fits or any(map(units.is_experts, module.children()))  # Ranks that gather other experts would hang.

    hooked, taken = set(_with_hooks(model)), {part for unit in _units_of_others(model) for part in unit.modules()}
    return [part for layer in units.layers(model) for part in units.split(layer, can_be_unit) if part in hooked]


def refuse_experts_by_module(model: nn.Module, cause: str) -> None:
    """For a set-up in which no units can be made. DeepSpeed gathers a leaf module as one by itself."""
    if set(units.routed_experts(model)) & set(_with_hooks(model)):
        raise UnsupportedSetupError(
            f"With {cause}, ZeRO-3 gathers each expert by itself, so the job would hang once ranks take different "
            "experts. Turn that off, or name the class that holds the experts in zero_optimization.leaf_module."
        )


def _units_of_others(model: nn.Module) -> Iterator[nn.Module]:
    """Modules that already have all of their parameters as external ones, as in a DeepSpeed that gathers by layer."""
    for module in model.modules():
        # Those of peft's wrapper come from `zero3_experts`.
        if (external := vars(module).get("_external_params")) and type(module).__name__ != "ParamWrapper":
            own = list(module.parameters())
            if own and all(id(each) in external and "_in_unit" not in vars(each) for each in own):
                yield module


def is_leaf(module: nn.Module) -> bool:
    return bool(vars(module).get("_z3_leaf"))


def _is_users_leaf(module: nn.Module) -> bool:
    return is_leaf(module) and not vars(module).get("_leaf_by_default")


def _with_hooks(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in () if is_leaf(module) else module.children():
        yield from _with_hooks(child)


def install(offload: Any, modules: list[nn.Module]) -> None:
    """`offload` is the `DeepSpeedZeRoOffload` that has just put its hooks on the model."""
    keys = {handle.id for handle in (*offload.forward_hooks, *offload.backward_hooks)}
    backward = _Backward(offload)
    for module in modules:
        unit = _Unit(module, backward)
        for parameter in unit.parameters:
            module._external_params[id(parameter)] = parameter
            parameter._in_unit = True
        for part in set(_with_hooks(module)):
            places = [(hooks, [key for key in hooks if key in keys]) for hooks in _hooks_of(part)]
            if all(len(found) == 2 for _, found in places):  # Or it is shared with a unit that came before.
                new = unit.hooks_for(part, *(hooks[key] for hooks, found in places for key in found))
                for (hooks, (first, second)), hook in zip(places, new, strict=True):
                    hooks[first] = hook  # In its place among the user's hooks, and removed by DeepSpeed's handle.
                    for key in [second] if hook else [first, second]:
                        del hooks[key]
        offload.forward_hooks += _lift_hooks_inside_adapters(module, keys)
    for module in [*modules, *_units_of_others(offload.module)]:
        # A leaf module reduces its gradients together by itself.
        offload.forward_hooks += units.reach_all_experts(module, list(filter(units.is_experts, _with_hooks(module))))


def _hooks_of(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks


def _lift_hooks_inside_adapters(unit: nn.Module, keys: set[int]) -> list[RemovableHandle]:
    """Two thirds of a layer's hooked modules are these, and torch calls a module much faster if it has no hooks."""
    linears = {
        part: None
        for adapted in filter(units.is_adapted, _with_hooks(unit))
        for part in _with_hooks(adapted)
        if isinstance(part, nn.Linear)
    }
    places = [(hooks, key) for part in linears for hooks in _hooks_of(part) for key in keys.intersection(hooks)]
    lifted: list[tuple[Any, int, ModuleHook]] = []

    def lift(module: nn.Module, args: object) -> None:
        lifted.extend([(hooks, key, hooks.pop(key)) for hooks, key in places if key in hooks and len(hooks) == 1])

    def put_back(module: nn.Module, args: object, output: object) -> None:
        for hooks, key, hook in lifted:
            hooks[key] = hook
            hooks.move_to_end(key, last=False)
        lifted.clear()

    return [
        unit.register_forward_pre_hook(torch.compiler.disable(lift)),
        unit.register_forward_hook(torch.compiler.disable(put_back), prepend=True, always_call=True),
    ]


@dataclass
class _Backward:
    """Autograd finishes a module before it turns to an earlier one, so a unit is done when the next one begins.

    It is done sooner if it has an input to watch, but inputs may be keywords or need no gradient.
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
        if unit and unit.is_held():
            self.offload.post_sub_module_backward_function(unit.module)


class _Unit:
    def __init__(self, module: nn.Module, backward: _Backward) -> None:
        self.module, self.backward, self.parameters = module, backward, list(module.parameters())
        self.id = vars(module).get("ds_id", vars(module).get("id"))  # Renamed in DeepSpeed 0.16.4.
        self.holders: set[int] = self.parameters[0].ds_active_sub_modules
        self.is_in_forward = False
        self.fetching = functools.partial(
            prefetch.fetching, backward.offload, module, self.parameters, len(list(module.modules()))
        )

    def is_held(self) -> bool:
        return self.id in self.holders

    def is_recomputing(self) -> bool:
        return self.backward.unit is self and self.is_held() and _is_in_backward()

    def hooks_for(
        self,
        part: nn.Module,
        fetch: ModuleHook,
        mark_inputs: ModuleHook,
        release: ModuleHook,
        mark_outputs: ModuleHook,
    ) -> tuple[ModuleHook | None, ModuleHook | None]:
        """A hook before and a hook after the unit or a part of it, in place of DeepSpeed's four."""
        groups_gradients = not isinstance(part, _USE_INPUT_ONCE)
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

        return before, after

    def _own_hooks(self, fetch: ModuleHook, release: ModuleHook) -> tuple[ModuleHook, ModuleHook]:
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
    """A module's gradients for an input are summed before they meet others, as under DeepSpeed's hook: same bits."""
    if not torch.is_grad_enabled():
        return args
    return tuple([each.view_as(each) if type(each) is Tensor and each.requires_grad else each for each in args])


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
