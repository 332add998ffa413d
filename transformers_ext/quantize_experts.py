"""Quantizes fused experts as they load, and dequantizes a few at a time for each matmul."""

from typing import Any

from torch import Tensor, nn

from quantshard.distributed import ShardGroup, devices_in
from quantshard.loading import bnb_experts, from_pretrained, v5
from quantshard.loading.load import current_load
from quantshard.lora import experts as adapting
from quantshard.nn.moe import experts
from quantshard.patching import Hook, Patch, Proceed, before
from transformers_ext import _runtime_loader, warn_unquantized_experts

_forward = experts.forward  # The first release's pickles name it here.


def _mark_experts(proceed: Proceed, self: Any, model: nn.Module, device_map: object = None) -> object:
    """Marks the `[experts, rows, columns]` parameters that this load will quantize."""
    load, config = current_load.get(), self.quantization_config
    is_4bit = getattr(config, "load_in_4bit", False)
    stacks = list(bnb_experts.stacks_to_quantize(model, config.llm_int8_skip_modules)) if load and is_4bit else []
    result = proceed()
    for module, name in stacks:
        bnb_experts.mark_for_quantization(module, name, config)
    devices = devices_in(device_map or "cpu")
    if load and stacks and not load.group and len(devices) == 1 and not isinstance(device := devices.pop(), str):
        # Load as the only shard of one rank. That reads in pieces, so no layer's experts are ever held in 16 bits.
        load.group, load.together = ShardGroup(0, 1, device, device), False
    return result


def _quantize_loaded(proceed: Proceed, model: nn.Module, target_name: str, param_value: Tensor) -> None:
    """Quantizes a marked parameter as transformers sets it."""
    path, _, name = target_name.rpartition(".")
    module = model.get_submodule(path)
    template, value = module._parameters.get(name), param_value
    if hasattr(module, "expert_states") and hasattr(template, "quant_type") and value.shape == template.shape:
        value = module._parameters[name] = bnb_experts.quantize(value, template)
    proceed(param_value=value)


def _wrap_forward(model: nn.Module) -> None:
    """Makes the modules with quantized experts dequantize them in their forward pass."""
    for module in model.modules():
        if hasattr(module, "expert_states"):
            bnb_experts.dequantize_in_forward(module)


PATCH = Patch(
    module=__name__,
    symptom="A 4-bit load leaves fused experts in 16 bits",
    links=("bitsandbytes-foundation/bitsandbytes#1849",),
    optional=("bitsandbytes",),
    fixed_in="transformers<5",
    uses=("transformers.quantizers.quantizers_utils:should_convert_module",),
    requires=("save_gathered_model",),
    option="quantize_experts",
    proposed_to="transformers",
    hooks=(
        *from_pretrained.RENDEZVOUS_HOOKS,
        *v5.HOOKS,
        Hook(from_pretrained.PREPROCESS, _mark_experts),
        Hook(v5.SET_PARAMETER, _quantize_loaded),
        before(from_pretrained.POSTPROCESS, _wrap_forward),
        *adapting.HOOKS,
        *_runtime_loader.HOOKS,
        *warn_unquantized_experts.PATCH.shared_hooks,  # Silences transformers' own warning about experts.
    ),
)
