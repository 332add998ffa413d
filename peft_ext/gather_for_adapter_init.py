"""If an adapter's initialization reads or rewrites the base weight, that weight is gathered, one layer at a time."""

from contextlib import nullcontext
from typing import Any

import torch

from quantshard.distributed import barrier, is_shard
from quantshard.engines import access
from quantshard.engines.sharding import load_group_of
from quantshard.engines.zero3 import partitions
from quantshard.formats import is_packed
from quantshard.patching import Hook, Patch, Proceed, patcher


def _reads_base_weights(config: Any) -> bool:
    """Whether initializing this adapter may read the base weights. Only plain LoRA is known not to."""
    variants = ("use_dora", "kasa_config")
    plain = getattr(config, "init_lora_weights", None) in (True, False, "gaussian", "eva")
    return config.peft_type != "LORA" or not plain or any(getattr(config, name, None) for name in variants)


def _inject_adapter(proceed: Proceed, self: torch.nn.Module, model: torch.nn.Module, adapter_name: str) -> object:
    is_sharded = (is_shard(p) or (partitions.is_partitioned(p) and is_packed(p)) for p in model.parameters())
    if not (_reads_base_weights(self.peft_config[adapter_name]) and any(is_sharded)):
        return proceed()

    def create(method: Proceed, config: object, name: str, target: Any, *args: object, **kwargs: object) -> object:
        base = target.get_base_layer() if hasattr(target, "get_base_layer") else target
        # If other code has gathered it in the meantime, that code also partitions it again.
        is_gathered = any(id(p) in released and not access.is_released(p) for p in base.parameters())
        with nullcontext() if is_gathered else access.editable(base):
            return method(config, name, target, *args, **kwargs)

    released = {id(p): p for p in model.parameters() if access.is_released(p)}
    barrier("initialise an adapter from sharded weights", load_group=load_group_of(model.parameters()))
    with patcher.wrapping(self, "_create_and_replace", create):
        return proceed()


def _loftq_step(proceed: Proceed, qweight: torch.Tensor) -> object:
    """Gathers one sharded weight while LoftQ computes its adapter."""
    if not access.is_released(qweight):
        return proceed()
    barrier("compute LoftQ weights from a sharded model", load_group=load_group_of([qweight]))
    with access.editable(torch.nn.ParameterList([qweight])):
        return proceed()


PATCH = Patch(
    module=__name__,
    symptom="OLoRA, LoftQ and other initialisations fail on, or unshard, a partitioned quantized weight",
    optional=("bitsandbytes",),
    uses=("peft.tuners.tuners_utils:BaseTuner._create_and_replace",),
    landed=("peft.tuners.tuners_utils:BaseTuner._init_reads_base_weights",),
    hooks=(
        Hook("peft.tuners.tuners_utils:BaseTuner.inject_adapter", _inject_adapter),
        Hook("peft.utils.loftq_utils:_loftq_init_new", _loftq_step),
    ),
)
