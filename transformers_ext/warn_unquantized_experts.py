"""Say so when a 4-bit load leaves most of the model's bytes in 16 bits."""

from typing import Any

from quantshard.core.format import owner_of
from quantshard.formats.bnb_experts import fused_experts, is_4bit
from quantshard.ledger import is_applied
from quantshard.loading.from_pretrained import PREPROCESS
from quantshard.log import warn_once
from quantshard.patch import Hook, Original, Patch
from quantshard.scope import is_disabled


def _warn(original: Original, quantizer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(quantizer, model, *args, **kwargs)
    if (
        is_4bit(quantizer.quantization_config)
        and not is_disabled()
        and not is_applied("quantize_experts")
        and any(fused_experts(model))
    ):
        quantized = sum(p.numel() / 2 for p in model.parameters() if owner_of(p))
        left = sum(p.nbytes for p in model.parameters() if not owner_of(p))
        if left > quantized:
            warn_once(
                f"{left / (left + quantized):.0%} of this model's bytes stay unquantized, because its experts are "
                "fused tensors. quantshard.apply_patches(quantize_experts=True) quantizes them too."
            )
    return result


PATCH = Patch(
    id="warn_unquantized_experts",
    library="transformers",
    symptom="A 4-bit load leaves fused experts in 16 bits without a word",
    links=("bitsandbytes-foundation/bitsandbytes#1849",),
    needs=("bitsandbytes",),
    fixed_in="transformers<5",
    uses=("transformers.quantizers.quantizers_utils:should_convert_module",),
    landed="transformers.quantizers.quantizer_bnb_4bit:Bnb4BitHfQuantizer._warn_about_unquantized_experts",
    hooks=(Hook(PREPROCESS, _warn, ("model",)),),
)
