"""Say so when a 4-bit load leaves most of the model's bytes in 16 bits."""

from typing import Any

from torch import nn

from quantshard import core, ledger, log, scope
from quantshard.formats.bnb_experts import fused_experts
from quantshard.loading.from_pretrained import PREPROCESS
from quantshard.patch import Hook, Patch, Proceed


def _warn(proceed: Proceed, self: Any, model: nn.Module) -> object:
    result, is_chosen = proceed(), scope.is_disabled() or ledger.is_applied("quantize_experts")
    if getattr(self.quantization_config, "load_in_4bit", False) and not is_chosen and any(fused_experts(model)):
        quantized = sum(p.numel() / 2 for p in model.parameters() if core.owner_of(p))
        left = sum(p.nbytes for p in model.parameters() if not core.owner_of(p))
        if left > quantized:
            log.warn_once(
                f"{left / (left + quantized):.0%} of this model's bytes stay unquantized, because its experts are "
                "fused tensors. quantshard.apply_patches(quantize_experts=True) quantizes them too."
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
