"""Warns when a 4-bit load leaves most of the model's bytes in 16 bits, because they are fused experts."""

import logging
from typing import Any

from torch import nn

from quantshard import log
from quantshard.formats import format_owning
from quantshard.loading.bnb_experts import stacks_to_quantize
from quantshard.loading.from_pretrained import PREPROCESS
from quantshard.patching import Hook, Patch, Proceed, patcher, scope


def _is_not_about_experts(record: logging.LogRecord) -> bool:
    return "experts" not in record.getMessage()


def _warn(proceed: Proceed, self: Any, model: nn.Module) -> object:
    config = self.quantization_config
    if scope.is_disabled() or not getattr(config, "load_in_4bit", False):
        return proceed()
    # A warning of transformers' own would repeat this one, and be wrong once the experts are quantized.
    upstream_logger = logging.getLogger(type(self).__module__)
    upstream_logger.addFilter(_is_not_about_experts)
    try:
        result = proceed()
    finally:
        upstream_logger.removeFilter(_is_not_about_experts)
    experts = sum(getattr(*each).nbytes for each in stacks_to_quantize(model, config.llm_int8_skip_modules))
    if experts and not patcher.is_applied("quantize_experts"):
        total = sum(p.numel() / 2 if format_owning(p) else p.nbytes for p in model.parameters())
        if experts > total / 2:
            log.warn_once(
                f"{experts / total:.0%} of this model's bytes stay unquantized, because they are fused experts. "
                "quantshard.apply_patches(quantize_experts=True) quantizes them too."
            )
    return result


PATCH = Patch(
    module=__name__,
    symptom="A 4-bit load leaves fused experts in 16 bits without a word",
    links=("bitsandbytes-foundation/bitsandbytes#1849",),
    needs=("bitsandbytes",),
    fixed_in="transformers<5",
    uses=("transformers.quantizers.quantizers_utils:should_convert_module",),
    landed=("transformers.quantizers.quantizer_bnb_4bit:Bnb4BitHfQuantizer._warn_about_unquantized_experts",),
    hooks=(Hook(PREPROCESS, _warn),),
)
