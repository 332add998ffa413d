"""Runs a module of fused experts whose stacks are quantized, through the module's own forward pass."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from quantshard import log
from quantshard.errors import UnsupportedSetupError
from quantshard.formats import Packing
from quantshard.nn import state_dict
from quantshard.nn.matmul import LowRankTerm
from quantshard.nn.moe import llama4
from quantshard.nn.moe.batches import Groups, dequantize_all
from quantshard.nn.moe.dispatch import Dispatch
from quantshard.nn.moe.lazy_stack import LazyStack, NeedsFullStackError, StackView
from quantshard.nn.weights import QuantizedWeight, quantized_weights
from quantshard.patching import Proceed, patcher

active_terms = ContextVar[Sequence[tuple[nn.Module, str, LowRankTerm]]]("quantshard_active_terms", default=())
"""(module, parameter name, term) of the adapters on the experts that are about to run."""


def terms_on(module: nn.Module, name: str) -> list[LowRankTerm]:
    return [term for owner, own_name, term in active_terms.get() if owner is module and own_name == name]


def wrap_forward(module: nn.Module) -> None:
    """Make the module dequantize its stacks as it uses them. It keeps its class, by which libraries know it."""
    module.forward = functools.partial(forward, module, module.forward)


def use_packing(module: nn.Module, name: str, packing: Packing) -> None:
    """Replace the stack `name` with an empty packed weight."""
    if "packings" not in vars(module):
        wrap_forward(module)
    module.compute_dtype = module._parameters[name].dtype
    module.packings = {**vars(module).get("packings", {}), name: packing}
    module._parameters[name] = packing.empty_weight()
    module._save_to_state_dict = functools.partial(state_dict.save_to_state_dict, module)
    module._load_from_state_dict = functools.partial(state_dict.load_from_state_dict, module)


def forward(module: nn.Module, own: Proceed, *args: Any, **kwargs: Any) -> object:
    """Call `own`, the module's forward pass, with a `LazyStack` in the place of each quantized stack."""
    run = torch.compiler.disable(_forward) if torch.compiler.is_compiling() else _forward
    return run(module, own, args, kwargs)


def _forward(module: nn.Module, own: Proceed, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    hidden = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.is_floating_point())
    device, groups = hidden.device.type, dict[Tensor, Groups]()
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    dispatch, weights = _way_to_experts(module)
    stacks = {
        weight.name: StackView(weight, weight.decoder.dtype or dtype, terms_on(module, weight.name), groups=groups)
        for weight in weights
    }

    def lazily(experts: Sequence[int] | None, *args: object, **kwargs: object) -> Any:
        lazy = {name: LazyStack(replace(each, experts=experts), each.weight.tensor) for name, each in stacks.items()}
        counted = {} if experts is None else {"num_experts": len(experts)}
        with patcher.overriding(module, **lazy, **counted), _plain_linear():
            return own(*args, **kwargs)

    def run(*args: Any, **kwargs: object) -> Any:
        try:
            return llama4.on_routed_tokens(lazily, hidden, count) if is_llama4 else lazily(None, *args, **kwargs)
        except NeedsFullStackError as error:
            cause = f"{type(module).__name__} passes its packed experts to {error}"
        return _on_full_stacks(list(stacks.values()), cause, functools.partial(own, **kwargs), args)

    is_llama4 = llama4.takes_all_tokens(module) and stacks.keys() == llama4.STACKS
    count = next(iter(stacks.values())).shape[0]
    if not dispatch:
        return run(*args, **kwargs)
    if is_llama4:
        return llama4.on_other_ranks(dispatch, lazily, hidden, count)
    return dispatch(run, *(inspect.signature(own).bind(*args, **kwargs).args if kwargs else args))


def _way_to_experts(module: nn.Module) -> tuple[Dispatch | None, Sequence[QuantizedWeight]]:
    """What sends this pass's tokens to other ranks, if anything does, and the stacks that this rank runs."""
    dispatch = vars(module).get("token_dispatch")
    if not (dispatch and dispatch.is_needed()):
        return None, quantized_weights(module, recurse=False)
    # A token that is sent meets the adapters that are active on its expert's rank, so those must be the sender's.
    adapters = [(name, term.name, term.scaling) for owner, name, term in active_terms.get() if owner is module]
    if "has_adapters" in vars(module) and not dispatch.is_same_on_all_ranks(repr(adapters)):
        return None, dispatch.full_stacks()
    return dispatch, dispatch.stacks


def _plain_linear() -> AbstractContextManager[None]:
    """Use torch's own `linear` for stacks. ZeRO-3's is an autograd function, inside which adapters get no gradient."""
    plain = torch._C._nn.linear

    def choose(usual: Proceed, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return (plain if isinstance(weight, LazyStack) else usual)(input, weight, bias)

    is_replaced = nn.functional.linear is not plain and not isinstance(nn.functional.linear, functools.partial)
    return patcher.wrapping(nn.functional, "linear", choose) if is_replaced else nullcontext()


def _on_full_stacks(stacks: list[StackView], cause: str, own: Proceed, args: Sequence[Any]) -> object:
    """Run the module with all of its experts dequantized, and again in the backward pass, so that none is kept."""
    way_out = 'Load the model with experts_implementation="grouped_mm", if it has that.'
    if any(each.terms for each in stacks):
        raise UnsupportedSetupError(f"{cause}, which cannot take an adapter. {way_out} Or target linear layers only.")
    log.warn_once(f"{cause}, so all of a layer's experts are decoded at once. {way_out}")

    def run(*args: object) -> object:
        full = {each.weight.name: dequantize_all(each.weight, each.dtype) for each in stacks}
        with patcher.overriding(stacks[0].weight.module, **full):
            return own(*args)

    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)
