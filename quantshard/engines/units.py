"""Finds a model's units: the modules whose parameters an engine should gather together."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.hooks import RemovableHandle

from quantshard.patching import patcher

CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def layers(model: nn.Module) -> list[nn.Module]:
    """The outermost modules whose class the model, or a model inside it, names in `_no_split_modules`.

    Outside those, a module that has a list of experts counts too, since all ranks must gather the same experts.
    """
    models = {module for module in model.modules() if hasattr(type(module), "_no_split_modules")}
    names = {name for each in models for name in each._no_split_modules or ()}

    def outermost(module: nn.Module) -> Iterator[nn.Module]:
        has_experts = any("expert" in name and is_expert_list(child) for name, child in module.named_children())
        if module not in models and (has_experts or any(base.__name__ in names for base in type(module).__mro__)):
            yield module
        else:
            for child in module.children():
                yield from outermost(child)

    return list(dict.fromkeys(outermost(model)))


def split(module: nn.Module, can_be_unit: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    """The module if it can be a unit, or else its largest parts that can. A unit has children with parameters."""
    has_parts = any(next(child.parameters(), None) is not None for child in module.children())
    if has_parts and not isinstance(module, CONTAINERS) and can_be_unit(module):
        yield module
    else:
        for child in module.children():
            yield from split(child, can_be_unit)


def walked_quickly(model: nn.Module) -> AbstractContextManager[None]:
    """Inside the block `model.named_modules` is several times as fast, but has another order and no names."""

    def walk(named_modules: object, *args: object, **kwargs: object) -> Iterator[tuple[str, nn.Module]]:
        found, seen = [model], {None, model}
        for module in found:
            for child in module._modules.values():
                if child not in seen:
                    seen.add(child)
                    found.append(child)
        return zip(itertools.repeat(""), found)

    return patcher.wrapping(model, "named_modules", walk)


def is_expert_list(module: nn.Module) -> bool:
    """Whether this is a list or dict of like modules with children, of which ranks may call different ones.

    peft's dicts of adapters do not count, since their entries have no children.
    """
    children = module.children() if isinstance(module, CONTAINERS) else ()
    kinds = [type(child) for child in children if next(child.children(), None) is not None]
    return len(set(kinds)) < len(kinds)


def experts_in(module: nn.Module) -> list[nn.Module]:
    """The lists of experts inside a module."""
    return list(filter(is_expert_list, module.modules()))


def routed_experts(model: nn.Module) -> list[nn.Module]:
    """The lists of experts in a model's layers, except Llama 4's packed ones, all of which every rank calls."""
    return [each for layer in layers(model) for each in experts_in(layer) if "fused_shapes" not in vars(each)]


def reach_all_experts(unit: nn.Module, experts: list[nn.Module]) -> list[RemovableHandle]:
    """Hook a unit so that every expert gets a gradient on every rank, in one order, as reducing them needs.

    An empty slice of each trained parameter is added to the unit's output. Backward gets to those slices last.
    """
    all_experts = nn.ModuleList(experts)
    pending: list[Tensor] = []

    def take_slices(module: nn.Module, args: object) -> None:
        trained = [each for each in all_experts.parameters() if each.requires_grad and torch.is_grad_enabled()]
        pending[:] = [torch.cat([each.view(-1)[:0] for each in trained]).sum()] if trained else []

    def add_slices(module: nn.Module, args: object, output: object) -> object:
        def add(tensor: Tensor) -> Tensor:
            return tensor + pending.pop() if pending and tensor.is_floating_point() and tensor.ndim else tensor

        return pytree.tree_map_only(Tensor, add, output) if pending else output

    def skip_if_recomputed(module: nn.Module, args: object) -> None:
        if not torch.is_grad_enabled():  # Reentrant checkpointing computes these gradients in a separate backward.
            pending.clear()

    handles = [each.register_forward_pre_hook(skip_if_recomputed) for each in _trained_layers(all_experts)]
    if handles:
        handles += [unit.register_forward_pre_hook(take_slices), unit.register_forward_hook(add_slices)]
    return handles


def is_adapted(module: nn.Module) -> bool:
    """Whether this is one of peft's layers, which wraps a base layer."""
    return "base_layer" in module._modules


def _trained_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that own a trained parameter. One of peft's layers owns all that is inside it."""
    if any(each.requires_grad for each in module.parameters(recurse=is_adapted(module))):
        yield module
    for child in () if is_adapted(module) else module.children():
        yield from _trained_layers(child)
