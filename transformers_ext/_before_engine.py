"""Keeps a model usable between its sharded load and the engine, or when no engine ever takes it."""

from collections.abc import Iterable
from typing import Any

import torch

from quantshard.log import warn_once
from quantshard.sharding import packed, scales
from quantshard.sharding.access import is_partitioned, is_released, read_scales, read_through_engine
from quantshard.sharding.deferred import materialize, share_in
from quantshard.sharding.rendezvous import meet_over


def guard(model: torch.nn.Module) -> None:
    for module in model.modules():
        module.register_forward_pre_hook(_gather_for_forward)
        if any(is_partitioned(parameter) for parameter in module.parameters(recurse=False)):
            module._register_load_state_dict_pre_hook(_before_loading, with_module=True)


def has_zero3_engine(module: torch.nn.Module) -> bool:
    return type(module._parameters).__name__ == "ZeROOrderedDict"


def _is_ours(parameter: Any) -> bool:
    return share_in(parameter) is not None or hasattr(parameter, "_zero_attributes")


@torch.inference_mode(False)  # The parameters outlive such a block, and may be trained.
def make_whole(parameters: Iterable[Any], purpose: str) -> None:
    """Turn parameters back into what a stock load gives, except those that a `GatheredParameters` block holds."""
    ours = list(dict.fromkeys(p for p in parameters if _is_ours(p) and is_released(p)))
    if not ours:
        return
    meet_over(purpose, [share.name if (share := share_in(p)) else p._share_name for p in ours])
    materialize([*ours, *(state.absmax for state in map(packed.quant_state, ours) if state is not None)], None)
    for parameter in filter(is_partitioned, ours):
        state = packed.quant_state(parameter)
        if scales.scales_in(state):
            scales.detach(state, read_scales(state))
        whole = read_through_engine(parameter)  # Its gather also fills the views that the script has taken.
        for name in vars(parameter).pop("_zero_attributes"):
            vars(parameter).pop(name, None)
        parameter.data = whole


def make_room_for(value: Any, parameter: Any) -> None:
    """Before a whole tensor is loaded into an empty parameter, as when an adapter brings its own embeddings."""
    if getattr(parameter, "ds_shape", None) == getattr(value, "shape", ()):
        make_whole([parameter], "load a tensor into a sharded model")


@torch.compiler.disable  # The first call takes the hook off every layer, before dynamo traces those.
def _gather_for_forward(module: torch.nn.Module, args: Any) -> None:
    # Once, not per layer: without an engine, nothing keeps the ranks' forward passes in step.
    if not has_zero3_engine(module):
        parameters = [parameter for parameter in module.parameters() if _is_ours(parameter)]
        if any(map(packed.is_packed, filter(is_released, parameters))):
            warn_once(
                "a sharded model runs without its engine, so every rank holds it whole until one takes it. Hand it to "
                "the engine first (with TRL's precompute_ref_log_probs, pass a ref_model). If it should stay whole, "
                "as a reward model may, load it inside `with quantshard.disabled():`."
            )
        make_whole(parameters, "run a sharded model without its engine")
        if any(map(_is_ours, parameters)):
            return  # The script has gathered these, and will release them again.
    for layer in module.modules():
        for key in [key for key, hook in layer._forward_pre_hooks.items() if hook is _gather_for_forward]:
            del layer._forward_pre_hooks[key]


def _before_loading(module: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
    if not has_zero3_engine(module):
        for name, parameter in module.named_parameters(recurse=False):
            make_room_for(state_dict.get(prefix + name), parameter)
