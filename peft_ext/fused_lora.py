"""LoRA on a quantized weight runs as one operation, which shares a dequantization between recompute and backward."""

from typing import Any

import torch
from torch import Tensor, nn

from quantshard.engines.zero3 import engine as zero3, unit_hooks
from quantshard.lora import fusing
from quantshard.patching import Hook, Patch, Proceed, after


def _lora_forward(proceed: Proceed, self: nn.Module, x: Tensor, **others: object) -> object:
    output = None if others or torch.compiler.is_compiling() else fusing.lora_layer(self, x)
    return proceed() if output is None else output


def _bitsandbytes_forward(proceed: Proceed, self: nn.Module, x: Tensor) -> object:
    """Serves layers without an adapter, disabled adapters, and those that take peft's own path."""
    output = None if torch.compiler.is_compiling() else fusing.frozen_layer(self, x)
    return proceed() if output is None else output


def _packed_forward(proceed: Proceed, self: nn.Module, input: Tensor) -> object:
    return _bitsandbytes_forward(proceed, self, input)


def _register_zero3_hooks(self: Any, module: nn.Module) -> None:
    if module is self.module:
        unit_hooks.mark_native_hooks(self)


PATCH = Patch(
    module=__name__,
    symptom="A LoRA layer passes over its output several times, and its weight is dequantized three times a step",
    optional=("bitsandbytes",),
    proposed_to="peft",
    hooks=(
        Hook("peft.tuners.lora.layer:Linear.forward", _lora_forward),
        Hook("peft.tuners.lora.bnb:Linear4bit.forward", _lora_forward, "bitsandbytes"),
        Hook("bitsandbytes.nn.modules:Linear4bit.forward", _bitsandbytes_forward, "bitsandbytes"),
        Hook("quantshard.nn.linear:PackedLinear.forward", _packed_forward),
        after(
            f"{zero3.OFFLOAD}._register_deepspeed_module",
            _register_zero3_hooks,
            "deepspeed>=0.20",
            beside="zero3_gather_by_layer",
            required=False,
        ),
    ),
)
