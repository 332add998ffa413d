"""Decides whether a call of a LoRA layer or a quantized layer can take the fused operation, and makes that call.

Each function here returns None where the layer's own forward pass must run.
"""

from typing import Any

import torch
from torch import Tensor, nn

from quantshard.formats import FORMATS
from quantshard.lora.bypassing import may_bypass
from quantshard.nn import PackedLinear, QuantizedWeight, fused

_PLAIN = (Tensor, nn.Parameter)


def frozen_layer(layer: nn.Module, input: Tensor) -> Tensor | None:
    """The output of a quantized layer without an adapter."""
    frozen = _describe(layer, input, _autocast_dtype(input))
    return frozen and fused.linear(input, frozen)


def lora_layer(layer: Any, input: Tensor) -> Tensor | None:
    """The output of one of peft's LoRA layers."""
    children = layer._modules  # `nn.Module.__getattr__` is slow, and this runs for each layer in each pass.
    if type(base := children["base_layer"]) is nn.Linear or (name := _only_adapter(layer)) is None:
        return None
    lora_a, lora_b = children["lora_A"]._modules[name], children["lora_B"]._modules[name]
    dropout, scaling = children["lora_dropout"]._modules[name], layer.scaling[name]
    # peft has FSDP1 make a unit of each factor, which is gathered only while it is called.
    are_units = "_fsdp_wrapped_module" in lora_a._modules
    if are_units:
        bypassed, down, up = [base], lora_a.weight, lora_b.weight
    elif _is_plain_product(lora_a) and _is_plain_product(lora_b):
        bypassed, down, up = [base, lora_a, lora_b], _tensor_of(lora_a, "weight"), _tensor_of(lora_b, "weight")
    else:
        return None
    if not (drops := type(dropout) is not nn.Identity):
        bypassed.append(dropout)
    is_plain = type(scaling) in (float, int) and type(down) in _PLAIN and type(up) in _PLAIN
    autocast_dtype = _autocast_dtype(input)
    if not (is_plain and may_bypass(layer, bypassed, input) and (frozen := _describe(base, input, autocast_dtype))):
        return None

    # peft's 4-bit layer casts the adapter's input and its result, unless autocast is on. It sees only CUDA's.
    dtype, casts = autocast_dtype or down.dtype, not (autocast_dtype and input.is_cuda)
    if not casts:
        frozen = frozen._replace(output_dtype=torch.promote_types(frozen.output_dtype, dtype))
    # If `down` is frozen, as in LoRA-FA, torch's own linear layers keep no input for the backward pass.
    calls_factors, dropped = are_units or (not down.requires_grad and torch.is_grad_enabled()), input
    if calls_factors or drops:
        dropped = dropout(input.to(down.dtype) if casts else input)
    if calls_factors:
        return fused.linear(input, frozen, lora_b(lora_a(dropped)), scaling)
    if not down.dtype is up.dtype is dtype:
        down, up = down.to(dtype), up.to(dtype)
    return fused.lora_linear(input, frozen, down, up, scaling, None if dropped is input else dropped)


def _only_adapter(layer: Any) -> str | None:
    """The name of the layer's one active adapter, if that is a plain LoRA which is neither disabled nor merged."""
    names = layer._modules["lora_A"]._modules.keys() & (active := layer.active_adapters)
    if len(names) != 1 or layer.disable_adapters or layer.merged_adapters:
        return None
    (name,) = names
    is_variant = name in vars(layer).get("lora_variant", ()) or layer.use_dora.get(name)
    return None if is_variant or active.count(name) > 1 else name


def _is_plain_product(factor: nn.Module) -> bool:
    return type(factor) is nn.Linear and _tensor_of(factor, "bias") is None


def _tensor_of(module: nn.Module, name: str) -> Any:
    """A parameter, or the plain attribute that FSDP1 has made of it. Under ZeRO-3, `getattr` would be slow."""
    return vars(module).get(name, module._parameters.get(name))


def _autocast_dtype(input: Tensor) -> torch.dtype | None:
    if not torch._C._is_any_autocast_enabled() or not torch.is_autocast_enabled(input.device.type):
        return None
    return torch.get_autocast_dtype(input.device.type)


def _describe(layer: Any, input: Tensor, dtype: torch.dtype | None) -> fused.Frozen | None:
    """The weight, bias and dtypes with which a layer would multiply `input`, if that is all that it would do.

    `dtype` is autocast's, if that is on.
    """
    if type(input) is not Tensor or input.ndim < 2 or not (input.is_floating_point() and input.numel()):
        return None
    if not (input.is_cuda or input.is_cpu or input.is_meta) or torch._C._are_functorch_transforms_active():
        return None
    if type(layer) is PackedLinear:
        weight, dtype = layer.record, dtype or input.dtype
        output_dtype = dtype
    else:
        for quant_format in FORMATS:
            if matmul := quant_format.as_matmul(layer, input):
                break
        else:
            return None
        weight, dtype = QuantizedWeight(layer, "weight", quant_format, matmul[0]), dtype or matmul[1]
        output_dtype = input.dtype
    if weight.decoder.shape != (layer.out_features, input.shape[-1]):
        return None
    return fused.Frozen(weight, _tensor_of(layer, "bias"), dtype, output_dtype)
