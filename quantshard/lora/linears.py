"""Lets peft adapt a `PackedLinear` like any linear layer, but refuses the methods that would change its weight."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from quantshard import errors
from quantshard.architectures import is_grouped_linear
from quantshard.engines.zero3.engine import PARTITIONING
from quantshard.nn import PackedLinear, packed_behind, quantized_weights, show_packed
from quantshard.patching import Hook, Proceed, patcher, scope

_METHODS = ("LORA", "ADALORA", "IA3", "VERA")
_INITIALISATIONS = (True, False, "gaussian", "eva")


def _inject_adapter(proceed: Proceed, self: nn.Module, model: nn.Module) -> object:
    if not any(weight.packing for weight in quantized_weights(model)):
        return proceed()
    with patcher.wrapping(self, "_create_and_replace", _adapt_layer):
        return proceed()


def _adapt_layer(create: Proceed, config: Any, name: str, target: Any, *args: object, **kwargs: object) -> object:
    """Wraps peft's `_create_and_replace`, to check each layer before it gets its adapter."""
    layer = target.get_base_layer() if hasattr(target, "get_base_layer") else target
    if isinstance(layer, PackedLinear):
        if is_grouped_linear(layer):
            raise errors.UnsupportedSetupError(
                f"peft cannot adapt a grouped linear layer, such as {kwargs.get('current_key')}. Leave it out of "
                'target_modules, as "all-linear" does.'
            )
        is_wrapped = kwargs.get("parameter_name") == "weight"
        if setting := "target_parameters" if is_wrapped else setting_that_rewrites_weights(config):
            raise errors.UnsupportedSetupError(
                f"{setting} reads or rewrites the base weights, which stay packed in {layer.packing.format.name}. Use "
                "LoRA or DoRA with the default initialisation, or start from the 16-bit model."
            )
    return create(config, name, target, *args, **kwargs)


def setting_that_rewrites_weights(config: Any) -> str | None:
    """The setting of a peft config with which peft would initialise from, or change, the base weights. Or None."""
    if config.peft_type not in _METHODS:
        return type(config).__name__
    if (initialisation := getattr(config, "init_lora_weights", True)) not in _INITIALISATIONS:
        return f"init_lora_weights={initialisation!r}"
    return "kasa_config" if getattr(config, "kasa_config", None) else None


def _gather(proceed: Proceed, params: Any) -> object:
    """`GatheredParameters(layer.weight)` gathers the packed parameter behind that attribute."""
    is_several = isinstance(params, Iterable) and not isinstance(params, Tensor)
    return proceed(params=list(map(packed_behind, params)) if is_several else packed_behind(params))


def _embedding_to_save(proceed: Proceed, layer: nn.Module | None) -> object:
    """Keeps a packed head out of a saved adapter. It cannot have changed, and only its own format could read it."""
    is_packed = isinstance(getattr(layer, "base_layer", layer), PackedLinear)
    return None if is_packed else proceed()


def _with_trained_tokens(proceed: Proceed) -> object:
    """Gives peft's trainable tokens the head's matrix, even while an engine is being shown the packed bytes."""
    if torch.compiler.is_compiling():  # Dynamo cannot trace a context variable.
        return proceed()
    with scope.setting(show_packed, False):
        return proceed()


HOOKS = (
    Hook("peft.utils.save_and_load:get_embedding_layer_name", _embedding_to_save, "peft", saves=True),
    Hook(
        "peft.tuners.trainable_tokens.layer:TrainableTokensLayer.get_merged_weights",
        _with_trained_tokens,
        "peft>=0.15",
    ),
    Hook("peft.tuners.tuners_utils:BaseTuner.inject_adapter", _inject_adapter, "peft"),
    Hook(f"{PARTITIONING}:GatheredParameters.__init__", _gather, beside="zero3_partition_on_load", saves=True),
)
