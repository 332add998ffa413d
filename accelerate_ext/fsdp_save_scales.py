"""`Accelerator.get_state_dict` of a 4-bit model under FSDP has the scales."""

from typing import Any

from accelerate_ext._fsdp1_state_dict import exporting
from quantshard.patch import Hook, Original, Patch
from quantshard.scope import setting
from quantshard.sharding import packed
from quantshard.sharding.access import layer_scales


def _get_state_dict(original: Original, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    with setting(exporting, True):
        state_dict = original(accelerator, model, *args, **kwargs)
    for prefix, layer in packed.quantized_layers(model):
        if hasattr(layer.weight, "placements"):
            absmax = layer_scales(layer)
            prefix = prefix.replace("_orig_mod.", "")
            if f"{prefix}weight" in state_dict:  # Only on rank 0.
                state_dict.update(packed.scale_entries(prefix, layer, absmax))
    return state_dict


PATCH = Patch(
    id="fsdp_save_scales",
    library="accelerate",
    symptom="Under FSDP, a saved 4-bit model has no scales",
    needs=("bitsandbytes",),
    requires=("fsdp1_packed_weights", "fsdp2_packed_weights"),
    landed="accelerate.utils.fsdp_4bit:fsdp2_add_quant_states",
    hooks=(Hook("accelerate.accelerator:Accelerator.get_state_dict", _get_state_dict, ("model",)),),
)
