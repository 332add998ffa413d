"""Finds a model's fused experts, and runs a module of them whose stacks are packed."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from quantshard import ledger, log
from quantshard.core import llama4, packed_state
from quantshard.core.format import is_packed
from quantshard.core.lazy_stack import LazyStack, LowRank, NeedsWholeError, Selection
from quantshard.core.packing import Packing
from quantshard.core.stack import Stack, StackWeight
from quantshard.errors import UnsupportedSetupError
from quantshard.patch import Proceed

active_terms = ContextVar[Sequence[tuple[nn.Module, str, LowRank]]]("quantshard_active_terms", default=())
"""The adapters on the stacks of the module that is about to run."""


def fused_experts(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """(path, module, name) of each stack that is not packed."""
    for path, module in model.named_modules():
        if "Experts" in type(module).__name__:
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter.ndim == 3:
                    yield path, module, name


def has_inputs_first(module: nn.Module) -> bool:
    """Whether its stacks are (experts, in, out), where others are (experts, out, in)."""
    return bool(getattr(module, "is_transposed", llama4.takes_all_tokens(module)))


def stacks_of(module: nn.Module) -> Mapping[str, Stack]:
    """Its packed ones, by name."""
    return vars(module).get("packed_stacks", {})


def packed_stacks(model: nn.Module) -> list[StackWeight]:
    return [StackWeight(module, *each) for module in model.modules() for each in stacks_of(module).items()]


def is_packed_in(module: nn.Module, name: str) -> bool:
    """Whether that parameter is packed, even if FSDP has put a plain tensor in its place."""
    return name in stacks_of(module) or (name == "weight" and is_packed(module))


def use_stacks(module: nn.Module, stacks: Mapping[str, Stack]) -> None:
    """From now on these parameters are packed."""
    if not stacks_of(module):
        module.forward = functools.partial(forward, module, module.forward)
    module.packed_stacks = {**stacks_of(module), **stacks}


def use_packing(module: nn.Module, name: str, packing: Packing[Stack]) -> None:
    """Replace a stack with an empty packed weight. The module keeps its class, by which libraries know it."""
    module.compute_dtype = module._parameters[name].dtype
    module.packings = {**vars(module).get("packings", {}), name: packing}
    module._parameters[name] = packing.empty_weight()
    module._save_to_state_dict = functools.partial(packed_state.save_to_state_dict, module)
    module._load_from_state_dict = functools.partial(packed_state.load_from_state_dict, module)
    use_stacks(module, {name: packing.decode})


def terms_on(module: nn.Module, name: str) -> list[LowRank]:
    return [term for owner, own_name, term in active_terms.get() if owner is module and own_name == name]


def forward(module: nn.Module, own: Proceed, *args: Any, **kwargs: Any) -> object:
    run = torch.compiler.disable(_forward) if torch.compiler.is_compiling() else _forward
    return run(module, own, args, kwargs)


def _forward(module: nn.Module, own: Proceed, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    hidden = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.is_floating_point())
    device, ends = hidden.device.type, dict[Tensor, list[int]]()
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    selections = [
        Selection(StackWeight(module, name, stack), stack.dtype or dtype, terms_on(module, name), ends=ends)
        for name, stack in stacks_of(module).items()
    ]

    def lazily(experts: Sequence[int] | None, *args: object, **kwargs: object) -> Any:
        lazy = {each.weight.name: LazyStack(each.of(experts), each.weight.tensor) for each in selections}
        counted = {} if experts is None else {"num_experts": len(experts)}
        with _shadowing(module, {**lazy, **counted}), _plain_linear():
            return own(*args, **kwargs)

    try:
        if llama4.takes_all_tokens(module) and stacks_of(module).keys() == llama4.STACKS:
            return llama4.on_routed_tokens(lazily, hidden, selections[0].shape[0])
        return lazily(None, *args, **kwargs)
    except NeedsWholeError as error:
        cause = f"{type(module).__name__} passes its packed experts to {error}"
    return _on_whole_stacks(selections, cause, functools.partial(own, **kwargs), args)


def _plain_linear() -> AbstractContextManager[None]:
    """ZeRO-3 replaces torch's with an autograd function, inside which an adapter would get no gradient."""
    plain = torch._C._nn.linear

    def choose(usual: Proceed, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return (plain if isinstance(weight, LazyStack) else usual)(input, weight, bias)

    is_replaced = nn.functional.linear is not plain and not isinstance(nn.functional.linear, functools.partial)
    return ledger.wrapping(nn.functional, "linear", choose) if is_replaced else nullcontext()


def _on_whole_stacks(selections: list[Selection], cause: str, own: Proceed, args: Sequence[Any]) -> object:
    way_out = 'Load the model with experts_implementation="grouped_mm", if it has that.'
    if any(each.terms for each in selections):
        raise UnsupportedSetupError(f"{cause}, which cannot take an adapter. {way_out} Or target linear layers only.")
    log.warn_once(f"{cause}, so all of a layer's experts are decoded at once. {way_out}")

    def run(*args: object) -> object:
        whole = {each.weight.name: each.weight.decode_all(each.dtype) for each in selections}
        with _shadowing(selections[0].weight.module, whole):
            return own(*args)

    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)


@contextmanager
def _shadowing(module: nn.Module, attributes: Mapping[str, object]) -> Iterator[None]:
    """FSDP1 keeps a parameter's view among the module's plain attributes."""
    before = {name: vars(module)[name] for name in attributes if name in vars(module)}
    vars(module).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(module)[name]
        vars(module).update(before)
