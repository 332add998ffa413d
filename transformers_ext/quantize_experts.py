"""Quantize fused experts to 4 bits as they load, and dequantize them for each forward pass."""

from typing import Any

from torch import Tensor, nn

from quantshard import core, errors
from quantshard.formats.bnb_experts import dequantize_in_forward, fused_experts, mark_for_quantization
from quantshard.loading import from_pretrained, v5
from quantshard.loading.load import current_load
from quantshard.patch import Hook, Patch, Proceed


def _mark_experts(proceed: Proceed, self: Any, model: nn.Module, device_map: object = None) -> object:
    load, config = current_load.get(), self.quantization_config
    is_4bit = getattr(config, "load_in_4bit", False)
    experts = list(fused_experts(model, config.llm_int8_skip_modules)) if load and is_4bit else []
    result = proceed()
    for module, name in experts:
        mark_for_quantization(module, name, config)
    devices = core.devices_in(device_map or "cpu")
    if load and experts and not load.group and len(devices) == 1 and not isinstance(device := devices.pop(), str):
        # One share that is the whole: read in pieces, no layer's experts are ever there in 16 bits.
        load.group, load.together = core.ShardGroup(0, 1, device, device), False
    return result


def _quantize_loaded(proceed: Proceed, model: nn.Module, target_name: str, param_value: Tensor) -> None:
    path, _, name = target_name.rpartition(".")
    module = model.get_submodule(path)
    template, value = module._parameters.get(name), param_value
    if hasattr(module, "expert_states") and hasattr(template, "quant_type") and value.shape == template.shape:
        value = module._parameters[name] = type(template)(value, **vars(template)).to(value.device)
    proceed(param_value=value)


def _wrap_forward(proceed: Proceed, model: nn.Module) -> object:
    for module in model.modules():
        if hasattr(module, "expert_states"):
            dequantize_in_forward(module)
    return proceed()


def _refuse_adapter(proceed: Proceed, base_layer: nn.Module) -> None:
    if getattr(base_layer, "expert_states", None):
        raise errors.UnsupportedSetupError(
            "LoRA cannot target quantized experts. Name only linear layers in target_modules (q_proj, v_proj, ...), "
            "or load the model without quantize_experts."
        )
    proceed()


PATCH = Patch(
    module=__name__,
    symptom="A 4-bit load leaves fused experts in 16 bits",
    links=("bitsandbytes-foundation/bitsandbytes#1849",),
    needs=("bitsandbytes",),
    fixed_in="transformers<5",
    uses=("transformers.quantizers.quantizers_utils:should_convert_module",),
    requires=("save_gathered_model",),
    option="quantize_experts",
    landed="transformers.quantizers.quantizer_bnb_4bit:Bnb4BitHfQuantizer.has_quantized_experts",
    hooks=(
        *from_pretrained.AGREEMENT_HOOKS,
        *v5.HOOKS,
        Hook(from_pretrained.PREPROCESS, _mark_experts),
        Hook(v5.SET_PARAMETER, _quantize_loaded),
        Hook(from_pretrained.POSTPROCESS, _wrap_forward),
        Hook("peft.tuners.lora.layer:ParamWrapper.__init__", _refuse_adapter, "peft>=0.17"),
    ),
)
