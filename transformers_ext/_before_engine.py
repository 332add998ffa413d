"""Keeps a model usable between its sharded load and the engine, or when no engine ever takes it."""

from collections.abc import Iterable
from typing import Any

import torch

from quantshard.errors import UnsupportedSetupError
from quantshard.log import warn_once
from quantshard.sharding import packed, scales
from quantshard.sharding.access import is_partitioned, read_scales, read_whole, write_partition
from quantshard.sharding.deferred import materialize, share_in
from quantshard.sharding.rendezvous import meet


def guard(model: torch.nn.Module) -> None:
    for module in model.modules():
        module.register_forward_pre_hook(_gather_for_forward)
        if any(is_partitioned(parameter) for parameter in module.parameters(recurse=False)):
            module._register_load_state_dict_pre_hook(_load_partitions, with_module=True)


def has_zero3_engine(module: torch.nn.Module) -> bool:
    return type(module._parameters).__name__ == "ZeROOrderedDict"


def _is_ours(parameter: Any) -> bool:
    return share_in(parameter) is not None or hasattr(parameter, "_zero_attributes")


def make_whole(parameters: Iterable[Any], purpose: str) -> None:
    """Turn parameters back into what a stock load gives."""
    ours = list(dict.fromkeys(filter(_is_ours, parameters)))
    if not ours:
        return
    meet(purpose)
    materialize([*ours, *(state.absmax for state in map(packed.quant_state, ours) if state is not None)], None)
    for parameter in filter(is_partitioned, ours):
        state = packed.quant_state(parameter)
        if scales.scales_in(state):
            scales.detach(state, read_scales(state))
        parameter.data = read_whole(parameter)
        for name in vars(parameter).pop("_zero_attributes"):
            vars(parameter).pop(name, None)


def _gather_for_forward(module: torch.nn.Module, args: Any) -> None:
    # Once, not per layer: without an engine, nothing keeps the ranks' forward passes in step.
    if not has_zero3_engine(module):
        parameters = list(module.parameters())
        if any(map(_is_ours, parameters)):
            warn_once(
                "a sharded model runs without its engine, so every rank now holds it whole. If that is the plan "
                "(a reward model, say), load it inside `with quantshard.disabled():`."
            )
            make_whole(parameters, "run a sharded model without its engine")
        elif any(_is_hollow(layer) for layer in module.modules()):
            raise UnsupportedSetupError(
                "This is a copy of a model that ZeRO-3 has partitioned, and it has no weights. Load the model again, "
                "or load the original inside `with quantshard.disabled():`."
            )
    for layer in module.modules():
        for key in [key for key, hook in layer._forward_pre_hooks.items() if hook is _gather_for_forward]:
            del layer._forward_pre_hooks[key]


def _is_hollow(layer: torch.nn.Module) -> bool:
    hooks = (getattr(hook, "hook", None) for hook in layer._load_state_dict_pre_hooks.values())
    own = list(layer.parameters(recurse=False))
    return _load_partitions in hooks and bool(own) and all(p.shape == (0,) and not is_partitioned(p) for p in own)


def _load_partitions(module: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
    """`load_state_dict` with whole tensors, as when an adapter brings its own embeddings."""
    if has_zero3_engine(module):
        return
    for name, parameter in module.named_parameters(recurse=False):
        value = state_dict.get(prefix + name)
        if value is not None and _is_ours(parameter) and parameter.shape != value.shape == parameter.ds_shape:
            meet(f"load {prefix}{name} into a sharded model")
            write_partition(parameter, value)
            state_dict[prefix + name] = parameter.data
