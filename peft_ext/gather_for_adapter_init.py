"""Adapters whose initialisation reads or rewrites the base weight get it whole, one layer at a time."""

from typing import Any

import torch

from quantshard import core, ledger
from quantshard.engines import access, zero3_partitions
from quantshard.patch import Hook, Original, Patch


def _reads_base_weights(config: Any) -> bool:
    """Of peft's many methods, only plain LoRA is known not to."""
    variants = ("use_dora", "kasa_config")
    plain = getattr(config, "init_lora_weights", None) in (True, False, "gaussian", "eva")
    return config.peft_type != "LORA" or not plain or any(getattr(config, name, None) for name in variants)


def _is_sharded_and_quantized(model: torch.nn.Module) -> bool:
    return any(
        core.is_share(p) or (zero3_partitions.is_partitioned(p) and core.is_packed(p)) for p in model.parameters()
    )


def _inject_adapter(
    original: Original, tuner: Any, model: Any, adapter_name: str, *args: object, **kwargs: object
) -> object:
    if not (_reads_base_weights(tuner.peft_config[adapter_name]) and _is_sharded_and_quantized(model)):
        return original(tuner, model, adapter_name, *args, **kwargs)

    def create(
        create_and_replace: Original, config: Any, name: str, target: Any, *args: object, **kwargs: object
    ) -> object:
        with access.editable(target.get_base_layer() if hasattr(target, "get_base_layer") else target):
            return create_and_replace(config, name, target, *args, **kwargs)

    core.meet("initialise an adapter from sharded weights")
    with ledger.wrapping(tuner, "_create_and_replace", create):
        return original(tuner, model, adapter_name, *args, **kwargs)


def _loftq_step(original: Original, qweight: Any, *args: object, **kwargs: object) -> object:
    if not access.is_released(qweight):
        return original(qweight, *args, **kwargs)
    core.meet("compute LoftQ weights from a sharded model")
    holder = torch.nn.Module()
    holder.weight = qweight
    with access.editable(holder):
        return original(qweight, *args, **kwargs)


PATCH = Patch(
    module=__name__,
    symptom="OLoRA, LoftQ and other initialisations fail on, or unshard, a partitioned quantized weight",
    needs=("bitsandbytes",),
    landed="peft.tuners.tuners_utils:BaseTuner._init_reads_base_weights",
    hooks=(
        Hook("peft.tuners.tuners_utils:BaseTuner.inject_adapter", _inject_adapter, ("model", "adapter_name")),
        Hook("peft.utils.loftq_utils:_loftq_init_new", _loftq_step, ("qweight",)),
    ),
)
