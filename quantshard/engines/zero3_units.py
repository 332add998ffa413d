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

from quantshard.engines import units, zero3_prefetch

_USE_INPUT_ONCE = (nn.Linear, nn.Identity, nn.Dropout, nn.SiLU)
_saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # From torch 2.8.


def choose(model: nn.Module, limit: int) -> list[nn.Module]:
    """Each layer, or its parts where it has a leaf module of the user's or more than `limit` elements."""

    def can_be_unit(module: nn.Module) -> bool:
        if any(map(_is_users_leaf, module.modules())):
            return False
        fits = not limit or sum(parameter.ds_numel for parameter in module.parameters()) <= limit
        return fits or any(map(units.is_experts, module.children()))  # Ranks that gather other experts would hang.

    hooked = set(_with_hooks(model))
    parts = (part for layer in units.layers(model) for part in units.split(layer, can_be_unit))
    return [part for part in parts if part in hooked and not is_leaf(part)]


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
    ours = {handle.id for handle in (*offload.forward_hooks, *offload.backward_hooks)}
    for_backward = {handle.id for handle in offload.backward_hooks}
    backward = _Backward(offload)
    for module in modules:
        unit = _Unit(module, backward)
        module._external_params.update({id(parameter): parameter for parameter in unit.parameters})
        for parameter in unit.parameters:
            parameter._in_unit = True
        for part in set(_with_hooks(module)):
            for hooks in (part._forward_pre_hooks, part._forward_hooks):
                for key in ours & hooks.keys():
                    is_before = hooks is part._forward_pre_hooks
                    if hook := unit.replacement(part, hooks[key], is_before, key in for_backward):
                        hooks[key] = hook
                    else:
                        del hooks[key]
        offload.forward_hooks += units.reach_all_experts(module, lambda each: hasattr(each, "ds_z3_leaf_module"))


@dataclass
class _Backward:
    """Autograd finishes a module before it turns to an earlier one, so a unit is done when the next one begins.

    DeepSpeed watches a module's inputs instead, and misses those that are keywords or need no gradient.
    """

    offload: Any
    unit: "_Unit | None" = None

    def begin(self, unit: "_Unit") -> None:
        self.end()
        zero3_prefetch.wait_for(self.offload, unit.module, unit.parameters)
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
        self.is_in_forward = False

    def is_held(self) -> bool:
        return self.id in self.parameters[0].ds_active_sub_modules

    def is_recomputing(self) -> bool:
        return self.backward.unit is self and self.is_held() and _is_in_backward()

    def replacement(self, part: nn.Module, hook: Callable, is_before: bool, for_backward: bool) -> Callable | None:
        """What takes the place of one of DeepSpeed's four hooks on the unit or on a part of it."""
        inside: Callable | None = None
        if not for_backward:
            if part is self.module:
                return functools.partial(self.fetch if is_before else self.release, hook)
        elif is_before:
            inside = None if isinstance(part, _USE_INPUT_ONCE) else _group_gradients
        elif part is self.module or is_leaf(part) or part._parameters:
            inside = self.watch  # On parts too: a loss may reach one without passing through the unit's output.
        if part is self.module or next(part.parameters(), None) is None:
            return inside
        return functools.partial(self.either, inside, hook)

    def either(self, inside: Callable | None, alone: Callable, *args: object) -> object:
        if not self.is_held():
            return alone(*args)
        return inside(*args) if inside else None

    @torch.compiler.disable
    def fetch(self, hook: Callable, *args: object) -> None:
        if not self.is_recomputing():
            zero3_prefetch.wait_for(self.backward.offload, self.module, self.parameters)
            hook(*args)
            self.is_in_forward = not _is_in_backward()

    @torch.compiler.disable
    def release(self, hook: Callable, *args: object) -> None:
        if not self.is_recomputing():
            self.is_in_forward = False
            hook(*args)

    @torch.compiler.disable
    def watch(self, module: nn.Module, args: object, output: object) -> None:
        if torch.is_grad_enabled() and not self.is_recomputing():
            for tensor in [output] if isinstance(output, Tensor) else pytree.tree_leaves(output):
                if node := getattr(tensor, "grad_fn", None):
                    node.register_prehook(self.before_backward)

    def before_backward(self, gradients: object) -> None:
        if not (self.is_held() and (self.backward.unit is self or self.is_in_forward)):
            self.backward.begin(self)


def _group_gradients(module: nn.Module, args: tuple[object, ...]) -> tuple[object, ...]:
    """A module's gradients for an input are summed before they meet others, as under DeepSpeed's hook: same bits."""
    if not torch.is_grad_enabled():
        return args
    return tuple([each.view_as(each) if type(each) is Tensor and each.requires_grad else each for each in args])


def can_use_torchs_linear(weight: Tensor) -> bool:
    """torch's keeps a view of the weight for backward, and autocast a copy. Under checkpointing nothing is kept."""
    if torch.compiler.is_compiling() or (weight.requires_grad and "_in_unit" not in vars(weight)):
        return False
    if torch.is_autocast_enabled(weight.device.type) and weight.dtype != torch.get_autocast_dtype(weight.device.type):
        return False
    if not torch.is_grad_enabled():  # As when bitsandbytes multiplies by a weight that it has decoded.
        return True
    hooks = _saved_tensor_hooks(True) if _saved_tensor_hooks and "_in_unit" in vars(weight) else None
    return bool(hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint")


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
