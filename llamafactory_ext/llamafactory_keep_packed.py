"""Under an engine, LLaMA-Factory trains a LoRA on a quantized checkpoint as it is, and allows 8 bits and EETQ.

It refuses or dequantizes those only because the unpatched libraries cannot shard them.
"""

import sys
from typing import Any

from quantshard.engines import access
from quantshard.loading.stock_or_packed import would_be_sharded
from quantshard.patching import Hook, Patch, Proceed, before, patcher

_QUANTIZATION = "llamafactory.model.model_utils.quantization"


def _note_method(model_args: Any, finetuning_args: Any) -> None:
    """The model is loaded without a look at how it will be trained.

    LLaMA-Factory has DoRA only on bitsandbytes, and merges earlier adapters only into an unquantized model.
    """
    merges_adapters = len(model_args.adapter_name_or_path or ()) > (0 if finetuning_args.create_new_adapter else 1)
    model_args.trains_plain_lora = finetuning_args.finetuning_type == "lora" and not (
        finetuning_args.pissa_init or finetuning_args.use_dora or merges_adapters
    )


def _configure_quantization(proceed: Proceed, config: Any, model_args: Any, init_kwargs: dict[str, Any]) -> None:
    if not (getattr(model_args, "trains_plain_lora", False) and access.is_any_configured()):
        return proceed()
    if getattr(config, "quantization_config", None):
        if not would_be_sharded(config):
            proceed()
        return
    if model_args.quantization_bit != 8 or model_args.quantization_method not in ("bnb", "eetq"):
        return proceed()
    guards = dict.fromkeys(("is_deepspeed_zero3_enabled", "is_fsdp_enabled", "check_version"), lambda *_, **__: False)
    with patcher.overriding(sys.modules[_QUANTIZATION], **guards):  # EETQ's own package is not needed either.
        proceed()
    init_kwargs.pop("device_map", None)


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3 and FSDP, LLaMA-Factory refuses quantized checkpoints, and dequantizes FP8 and MXFP4",
    uses=(f"{_QUANTIZATION}:is_deepspeed_zero3_enabled", f"{_QUANTIZATION}:is_fsdp_enabled"),
    requires=("shard_quantized_checkpoints",),
    proposed_to="llamafactory",
    hooks=(
        before("llamafactory.hparams.parser:_verify_model_args", _note_method),
        Hook("llamafactory.model.patcher:configure_quantization", _configure_quantization),
    ),
)
