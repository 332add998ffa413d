"""Finds a model's units: the modules whose parameters an engine should gather together."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.hooks import RemovableHandle

from quantshard.patching import patcher

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def layers(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that the model, or a model inside it, names in `_no_split_modules`.

    Outside those, a module that has a list of experts counts too, since ranks must gather all of them alike.
    """
    models = {module for module in model.modules() if hasattr(type(module), "_no_split_modules")}
    names = {name for each in models for name in each._no_split_modules or ()}

    def below(module: nn.Module) -> Iterator[nn.Module]:
        has_experts = any("expert" in name and is_experts(child) for name, child in module.named_children())
        if module not in models and (has_experts or any(base.__name__ in names for base in type(module).__mro__)):
            yield module
        else:
            for child in module.children():
                yield from below(child)

    return list(dict.fromkeys(below(model)))


def split(module: nn.Module, can_be_unit: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    """The module if it can be a unit, or else its largest parts that can."""
    if not any(next(child.parameters(), None) is not None for child in module.children()):
        return
    if not isinstance(module, _CONTAINERS) and can_be_unit(module):
        yield module
    else:
        for child in module.children():
            yield from split(child, can_be_unit)


def walked_quickly(model: nn.Module) -> AbstractContextManager[None]:
    """Inside the block the model's modules come in another order and without names, several times as fast."""

    def walk(named_modules: object, *args: object, **kwargs: object) -> Iterator[tuple[str, nn.Module]]:
        found, seen = [model], {None, model}
        for module in found:
            for child in module._modules.values():
                if child not in seen:
                    seen.add(child)
                    found.append(child)
        return zip(itertools.repeat(""), found)

    return patcher.wrapping(model, "named_modules", walk)


def is_experts(module: nn.Module) -> bool:
    """Whether this holds like modules, of which each rank may call others. peft's adapters are the same on all."""
    if not isinstance(module, _CONTAINERS):
        return False
    kinds = [type(child) for child in module.children() if next(child.children(), None) is not None]
    return len(set(kinds)) < len(kinds)


def experts_in(module: nn.Module) -> list[nn.Module]:
    return list(filter(is_experts, module.modules()))


def routed_experts(model: nn.Module) -> list[nn.Module]:
    """The lists of experts in its layers, but for Llama 4's packed ones, of which every rank calls all."""
    return [each for layer in layers(model) for each in experts_in(layer) if "fused_shapes" not in vars(each)]


def reach_all_experts(unit: nn.Module, experts: list[nn.Module]) -> list[RemovableHandle]:
    """Give every expert a gradient on every rank, in one order, as the engines need to reduce them.

    An empty slice of each parameter is added to the unit's output. Backward gets to those slices last.
    """
    together = nn.ModuleList(experts)
    pending: list[Tensor] = []

    def take_slices(module: nn.Module, args: object) -> None:
        trained = [each for each in together.parameters() if each.requires_grad and torch.is_grad_enabled()]
        pending[:] = [torch.cat([each.view(-1)[:0] for each in trained]).sum()] if trained else []

    def add_slices(module: nn.Module, args: object, output: object) -> object:
        def add(tensor: Tensor) -> Tensor:
            return tensor + pending.pop() if pending and tensor.is_floating_point() and tensor.ndim else tensor

        return pytree.tree_map_only(Tensor, add, output) if pending else output

    def notice_recomputation(module: nn.Module, args: object) -> None:
        if not torch.is_grad_enabled():  # A reentrant checkpoint brings these gradients in a backward of its own.
            pending.clear()

    handles = [each.register_forward_pre_hook(notice_recomputation) for each in _trained_layers(together)]
    if handles:
        handles += [unit.register_forward_pre_hook(take_slices), unit.register_forward_hook(add_slices)]
    return handles


def is_adapted(module: nn.Module) -> bool:
    return "base_layer" in module._modules


def _trained_layers(module: nn.Module) -> Iterator[nn.Module]:
    if any(each.requires_grad for each in module.parameters(recurse=is_adapted(module))):
        yield module
    for child in () if is_adapted(module) else module.children():
        yield from _trained_layers(child)
