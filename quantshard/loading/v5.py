"""Adapter for transformers 5's loader: one tensor at a time, each cut down to a share as it is set."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from quantshard import core
from quantshard.loading.load import sharded_load
from quantshard.patch import Hook, Original

V5 = "transformers>=5"
SET_PARAMETER = "transformers.core_model_loading:set_param_for_module"
CONVERTERS = tuple(f"transformers.core_model_loading:{name}.convert" for name in ("WeightRenaming", "WeightConverter"))


@dataclass
class UnreadTensor:
    """A checkpoint tensor that is read when called, and says what it is before that."""

    read: Original
    key: str | None
    dtype: torch.dtype | None

    def __call__(self) -> torch.Tensor:
        return self.read()


def _load_files(original: Original, *args: object, **kwargs: object) -> object:
    """Where it must not map the files, transformers would read all of them into RAM."""
    from transformers import modeling_utils

    load, call = sharded_load(), inspect.signature(original).bind(*args, **kwargs)
    if load and load.stored and call.arguments["state_dict"] is None:
        on_mount = getattr(modeling_utils, "_is_on_hf_mount", lambda path: False)
        if getattr(call.arguments.get("load_config"), "disable_mmap", False) or any(map(on_mount, load.files)):
            call.arguments["state_dict"] = dict(load.stored)
    return original(*call.args, **call.kwargs)


def _load_state_dict(original: Original, model: nn.Module, state_dict: Any, *args: object, **kwargs: object) -> object:
    load = sharded_load()
    if load is None:
        return original(model, state_dict, *args, **kwargs)
    load.check_checkpoint(state_dict, load.stored)
    load.keys = {id(tensor): key for key, tensor in state_dict.items()}
    result = original(model, state_dict, *args, **kwargs)
    if load.slices is not None:
        load.slices.finish()
    _mark_loaded(model)
    return result


def _mark_loaded(module: nn.Module) -> bool:
    """Keep `_init_weights` away from loaded modules: some read a weight before they check its flag."""
    children = [_mark_loaded(child) for child in module.children()]
    parameters = [parameter for parameter in module._parameters.values() if parameter is not None]
    loaded = all(children) and not module._buffers and all(map(core.is_share, parameters))
    if loaded and (parameters or children):
        module._is_hf_initialized = True
    return loaded


def _spawn(
    original: Original,
    thread_pool: Any,
    tensor: Any,
    device: Any = None,
    dtype: Any = None,
    *args: object,
    **kwargs: object,
) -> object:
    load = sharded_load()
    if load is None:
        return original(thread_pool, tensor, device, dtype, *args, **kwargs)
    # The pool would read ahead without bound, up to the whole checkpoint.
    return UnreadTensor(original(None, tensor, device, dtype, *args, **kwargs), load.keys.get(id(tensor)), dtype)


def _convert(original: Original, transform: Any, layer_name: str, *args: object, **kwargs: object) -> object:
    """transformers notes a failed conversion and goes on, while the other ranks need the cause now."""
    from transformers.core_model_loading import SkipParameters

    try:
        return original(transform, layer_name, *args, **kwargs)
    except SkipParameters as skip:
        if sharded_load() is None:
            raise
        cause = skip.__context__
        raise RuntimeError(f"{layer_name} could not be converted: {type(cause).__name__}: {cause}") from cause


def _set_parameter(
    original: Original, model: nn.Module, target_name: str, value: Any, *args: object, **kwargs: object
) -> None:
    original(model, target_name, value, *args, **kwargs)
    if load := sharded_load():
        path, _, name = target_name.rpartition(".")
        module = model.get_submodule(path)
        load.keep_share(module, target_name, module._parameters.get(name))


def skip_warmup(original: Original, *args: object, **kwargs: object) -> None:
    """The warm-up reserves room for the whole model."""
    if sharded_load() is None:
        original(*args, **kwargs)


HOOKS = (
    Hook("transformers.modeling_utils:PreTrainedModel._load_pretrained_model", _load_files, ("state_dict",), V5),
    Hook(
        "transformers.modeling_utils:convert_and_load_state_dict_in_model",
        _load_state_dict,
        ("model", "state_dict"),
        V5,
    ),
    Hook("transformers.core_model_loading:spawn_materialize", _spawn, ("thread_pool", "tensor", "dtype"), V5),
    *(Hook(target, _convert, ("layer_name",), V5) for target in CONVERTERS),
    Hook(SET_PARAMETER, _set_parameter, ("model", "target_name"), V5),
    Hook("transformers.modeling_utils:caching_allocator_warmup", skip_warmup, when=V5),
)
