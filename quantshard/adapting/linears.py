"""peft treats a `PackedLinear` as any linear layer, which is right until it takes the weight for the matrix."""

from typing import Any

from torch import nn

from quantshard import core, errors, ledger
from quantshard.patch import Hook, Proceed

_METHODS = ("LORA", "ADALORA", "IA3", "VERA")
_INITIALISATIONS = (True, False, "gaussian", "eva")


def _inject_adapter(proceed: Proceed, self: nn.Module, model: nn.Module) -> object:
    if not any(core.packed_weights(model)):
        return proceed()
    with ledger.wrapping(self, "_create_and_replace", _adapt_layer):
        return proceed()


def _adapt_layer(create: Proceed, config: Any, name: str, target: Any, *args: object, **kwargs: object) -> object:
    layer = target.get_base_layer() if hasattr(target, "get_base_layer") else target
    if isinstance(layer, core.PackedLinear):
        is_wrapped = kwargs.get("parameter_name") == "weight"
        if setting := "target_parameters" if is_wrapped else needs_the_matrix(config):
            raise errors.UnsupportedSetupError(
                f"{setting} reads or rewrites the base weights, which stay packed in {layer.packing.format_name}. Use "
                "LoRA or DoRA with the default initialisation, or start from the 16-bit model."
            )
    return create(config, name, target, *args, **kwargs)


def needs_the_matrix(config: Any) -> str | None:
    if config.peft_type not in _METHODS:
        return type(config).__name__
    if (initialisation := getattr(config, "init_lora_weights", True)) not in _INITIALISATIONS:
        return f"init_lora_weights={initialisation!r}"
    return "kasa_config" if getattr(config, "kasa_config", None) else None


def _dequantize(proceed: Proceed, module: nn.Module) -> object:
    return module.decode(module.compute_dtype) if isinstance(module, core.PackedLinear) else proceed()


HOOKS = (
    Hook("peft.tuners.tuners_utils:BaseTuner.inject_adapter", _inject_adapter, "peft"),
    Hook("peft.tuners.lora.dora:dequantize_module_weight", _dequantize, "peft"),
)
