"""Shards each parameter as transformers 5 loads it, one tensor at a time."""

import functools
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from quantshard.checkpoint import StoredTensor
from quantshard.distributed import is_shard
from quantshard.loading import packed_layers
from quantshard.loading.load import Load, sharded_load
from quantshard.mapping.key_map import KeyMap, Target
from quantshard.mapping.stored_weights import per_expert_stacks
from quantshard.nn import quantized_weights, show_packed
from quantshard.patching import Hook, Proceed, after, patcher, scope

V5 = "transformers>=5"
SET_PARAMETER = "transformers.core_model_loading:set_param_for_module"
CONVERTERS = tuple(f"transformers.core_model_loading:{name}.convert" for name in ("WeightRenaming", "WeightConverter"))


def _load_files(proceed: Proceed, state_dict: object) -> object:
    """Give transformers our unread tensors. It would open the files again, and might read them into RAM."""
    if (load := sharded_load()) and load.stored and state_dict is None:
        return proceed(state_dict=dict(load.stored))
    return proceed()


def _load_state_dict(
    proceed: Proceed, model: nn.Module, state_dict: dict[str, object], load_config: Any = None
) -> object:
    if (load := sharded_load()) is None:
        return proceed()
    load.progress.start(load.files)
    key_map, tensors = KeyMap(model, load_config.weight_mapping or ()), dict(state_dict)
    way = _load_packed_first if hasattr(load.quantizer, "packs_layers") else _load_reading_ahead
    result = way(proceed, load, key_map, tensors, load_config)
    if load.slices is not None:
        load.slices.finish()
    _mark_loaded(model)
    return result


def _load_reading_ahead(proceed: Proceed, load: Load, key_map: KeyMap, tensors: dict[str, Any], config: Any) -> object:
    """Load a bitsandbytes model: start to read the shards, while transformers still matches keys with layers."""
    _fuse_experts(key_map, load, tensors)
    started = load.slices.read_ahead(key_map.model) if load.slices else {}
    _check(load, tensors)
    plain = {key: each for key, each in started.items() if key in tensors and _is_plain(key, key_map, load, config)}
    result = _load_with_transformers(proceed, load, _without(tensors, plain))
    for key, each in plain.items():
        load.take_slice(key_map.modules[key.rpartition(".")[0]], key, each, [key])
    result[0].missing_keys -= set(plain)
    return result


def _load_packed_first(proceed: Proceed, load: Load, key_map: KeyMap, tensors: dict[str, Any], config: Any) -> object:
    """Load a model with packed layers: fill those first, and give transformers the remaining tensors."""
    load.cleanup.enter_context(scope.setting(show_packed, True))
    _check(load, tensors)
    rest = _without(tensors, packed_layers.load_into(key_map, load, tensors))
    _fuse_experts(key_map, load, rest)
    # The remaining tensors are unquantized, so transformers must cast them. 5.17 would skip renamed keys.
    with patcher.overriding(load.quantizer, pre_quantized=False):
        result = _load_with_transformers(proceed, load, rest)
    result[0].missing_keys -= {packed.key for packed in quantized_weights(key_map.model)}
    return result


def _check(load: Load, tensors: dict[str, Any]) -> None:
    """Check that all ranks have these same tensors."""
    stored = {key: each for key, each in tensors.items() if isinstance(each, StoredTensor)}
    load.check_checkpoint(tensors, stored, load.files)


def _without(tensors: dict[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: tensor for key, tensor in tensors.items() if key not in keys}


def _load_with_transformers(proceed: Proceed, load: Load, tensors: dict[str, Any]) -> Any:
    load.keys = {id(tensor): key for key, tensor in tensors.items()}
    return proceed(state_dict=tensors)


def _is_plain(key: str, key_map: KeyMap, load: Load, config: Any) -> bool:
    """Whether transformers would neither rename nor cast this tensor, so that it need not see it at all."""
    keeps_dtype = (
        not (config.dtype_plan or load.quantizer.pre_quantized)
        and getattr(key_map.empty.get(key), "dtype", None) == config.dtype
    )
    return keeps_dtype and key_map.target(key) == Target(key)


def _fuse_experts(key_map: KeyMap, load: Load, tensors: dict[str, Any]) -> None:
    """Replace each stack's unread 16-bit tensors with one, as transformers takes a third of a millisecond per key."""
    for stack in per_expert_stacks(key_map, tensors):
        is_plain = stack.key not in tensors and key_map.target(stack.key) == Target(stack.key)
        is_unread = all(isinstance(tensors[key], StoredTensor) for key in stack.keys)
        if is_plain and is_unread and (fused := stack.unquantized()) is not None:
            # Without a converter, as for Kimi-K2, transformers would leave the experts at random values.
            if key_map.target(stack.keys[0]).converter:
                key_map.keep_converter(stack.keys[0])
            elif stack.transposed:
                fused = fused.transposed()
            for key in stack.keys:
                del tensors[key]
            tensors[stack.key] = load.stored[stack.key] = fused


def _mark_loaded(module: nn.Module) -> bool:
    """Keep `_init_weights` away from loaded modules, since some read a weight before they check its flag."""
    children = [_mark_loaded(child) for child in module.children()]
    parameters = [parameter for parameter in module._parameters.values() if parameter is not None]
    loaded = all(children) and not module._buffers and all(map(is_shard, parameters))
    if loaded and (parameters or children):
        module._is_hf_initialized = True
    return loaded


def _spawn(proceed: Proceed, thread_pool: object, tensor: object, dtype: torch.dtype | None) -> object:
    """Return a function that reads the tensor, and has its `key`. The thread pool would read ahead without bound."""
    if (load := sharded_load()) is None:
        return proceed()
    unread = functools.partial(proceed(thread_pool=None))
    vars(unread).update(key=load.keys.get(id(tensor)), dtype=dtype)
    return unread


def source_keys(conversion: Any) -> list[str | None]:
    """The checkpoint keys that a conversion has yet to read."""
    return [getattr(tensor, "key", None) for group in conversion.collected_tensors.values() for tensor in group]


def _convert(proceed: Proceed, self: object, layer_name: str) -> object:
    """Raise at once if a conversion fails. transformers would go on, while the other ranks need the cause."""
    from transformers.core_model_loading import SkipParameters

    if (load := sharded_load()) is None:
        return proceed()
    keys = source_keys(self)
    try:
        converted = proceed()
    except SkipParameters as skip:
        cause = skip.__context__
        raise RuntimeError(f"{layer_name} could not be converted: {type(cause).__name__}: {cause}") from cause
    load.progress.count(keys)
    return converted


def _keep_shard(model: nn.Module, target_name: str) -> None:
    """Shard the parameter that transformers has just loaded in full."""
    if load := sharded_load():
        load.keep_shard(model.get_submodule(target_name.rpartition(".")[0]), target_name)


def _skip_warmup(proceed: Proceed) -> None:
    """Skip the allocator's warm-up, which reserves room for the full model."""
    if sharded_load() is None:
        proceed()


HOOKS = (
    Hook("transformers.modeling_utils:PreTrainedModel._load_pretrained_model", _load_files, V5),
    Hook("transformers.modeling_utils:convert_and_load_state_dict_in_model", _load_state_dict, V5),
    Hook("transformers.core_model_loading:spawn_materialize", _spawn, V5),
    *(Hook(target, _convert, V5) for target in CONVERTERS),
    after(SET_PARAMETER, _keep_shard, V5),
    Hook("transformers.modeling_utils:caching_allocator_warmup", _skip_warmup, "transformers>=4.50"),
)
