"""Quantize fused experts to 4 bits as they load, and dequantize them for each forward pass.

`bitsandbytes.nn.parametrize` does not serve here: it renames the parameter, moves it into a child module that an
engine gathers too late for backward, and lets autograd keep every dequantized tensor.
"""

import functools
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from quantshard.errors import UnsupportedSetupError
from quantshard.patch import Hook, Original, Patch
from quantshard.sharding import packed
from quantshard.sharding.share import ShardGroup, as_bytes
from transformers_ext import _from_pretrained, _loader_v5
from transformers_ext._engines import devices_in
from transformers_ext._experts import fused_experts, is_4bit
from transformers_ext._load import Sharder, current_load


def _mark_experts(original: Original, quantizer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    from bitsandbytes.nn import Params4bit

    load = current_load.get()
    config = quantizer.quantization_config
    experts = list(fused_experts(model, config.llm_int8_skip_modules)) if load and is_4bit(quantizer) else []
    result = original(quantizer, model, *args, **kwargs)
    for module, name in experts:
        if module._parameters[name].numel() >= 2**31:
            raise UnsupportedSetupError(
                f"{type(module).__name__}.{name} has 2^31 values or more, which bitsandbytes' kernels cannot index. "
                "Load this model without quantize_experts."
            )
        module.expert_states = {}
        module._parameters[name] = Params4bit(
            module._parameters[name].data,
            compress_statistics=config.bnb_4bit_use_double_quant,
            quant_type=config.bnb_4bit_quant_type,
            quant_storage=config.bnb_4bit_quant_storage,
        )
    devices = devices_in(kwargs.get("device_map") or "cpu")
    if load and experts and not load.sharder and len(devices) == 1 and not isinstance(device := devices.pop(), str):
        # One share that is the whole: read in pieces, no layer's experts are ever there in 16 bits.
        load.sharder, load.together = Sharder("", ShardGroup(0, 1, device, device)), False
    return result


def _quantize_loaded(original: Original, model: Any, target_name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    path, _, name = target_name.rpartition(".")
    module = model.get_submodule(path)
    template = module._parameters.get(name)
    if hasattr(module, "expert_states") and hasattr(template, "quant_type") and value.shape == template.shape:
        value = module._parameters[name] = type(template)(value, **vars(template)).to(value.device)
    original(model, target_name, value, *args, **kwargs)


def _wrap_forward(original: Original, quantizer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    for module in model.modules():
        if hasattr(module, "expert_states"):
            # The module keeps the states, because FSDP replaces the parameters.
            states = {name: packed.quant_state(parameter) for name, parameter in module._parameters.items()}
            module.expert_states = {name: state for name, state in states.items() if state is not None}
            module.forward = functools.partial(_forward, module, module.forward)
    return original(quantizer, model, *args, **kwargs)


def _forward(module: Any, forward: Original, *args: Any, **kwargs: Any) -> Any:
    from bitsandbytes.functional import dequantize_4bit

    def run(*args: Any) -> Any:
        try:
            for name, state in module.expert_states.items():
                data = as_bytes(getattr(module, name))[: (state.shape.numel() + 1) // 2]
                vars(module)[name] = dequantize_4bit(data.view(-1, 1), state)  # Shadows the parameter.
            return forward(*args, **kwargs)
        finally:
            for name in module.expert_states:
                vars(module).pop(name, None)

    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)


def _refuse_adapter(original: Original, wrapper: Any, base_layer: Any, *args: Any, **kwargs: Any) -> None:
    if getattr(base_layer, "expert_states", None):
        raise UnsupportedSetupError(
            "LoRA cannot target quantized experts. Name only linear layers in target_modules (q_proj, v_proj, ...), "
            "or load the model without quantize_experts."
        )
    original(wrapper, base_layer, *args, **kwargs)


PATCH = Patch(
    id="quantize_experts",
    library="transformers",
    symptom="A 4-bit load leaves fused experts in 16 bits",
    links=("bitsandbytes-foundation/bitsandbytes#1849",),
    needs=("bitsandbytes",),
    fixed_in="transformers<5",
    uses=("transformers.quantizers.quantizers_utils:should_convert_module",),
    requires=("save_gathered_model",),
    option="quantize_experts",
    landed="transformers.quantizers.quantizer_bnb_4bit:Bnb4BitHfQuantizer.has_quantized_experts",
    hooks=(
        *_from_pretrained.HOOKS,
        *_loader_v5.HOOKS,
        Hook(_from_pretrained.PREPROCESS, _mark_experts),
        Hook(_loader_v5.SET_PARAMETER, _quantize_loaded),
        Hook(_from_pretrained.POSTPROCESS, _wrap_forward),
        Hook("peft.tuners.lora.layer:ParamWrapper.__init__", _refuse_adapter, ("base_layer",), "peft>=0.17"),
    ),
)
