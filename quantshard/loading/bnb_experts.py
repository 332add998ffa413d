"""Quantizes fused experts to bitsandbytes' 4 bits while they load.

The bytes and scales are those of quantizing the stack in one piece. `bitsandbytes.nn.parametrize` does not serve here:
it moves the parameter into a child module that an engine gathers too late for backward, and decodes all of it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from quantshard.architectures import fused_experts
from quantshard.distributed import reinterpret_as
from quantshard.formats import bnb_4bit
from quantshard.formats.bnb import library
from quantshard.nn.moe.experts import wrap_forward

_PIECE = 2**27
"""bitsandbytes' kernels index with 32 bits, so they get this many values at a time."""


def stacks_to_quantize(model: nn.Module, skipped: list[str] | None = None) -> Iterator[tuple[nn.Module, str]]:
    """(module, name) of each stack outside the `skipped` modules."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    return ((module, name) for path, module, name in fused_experts(model) if should_convert_module(path, skipped))


def mark_for_quantization(module: nn.Module, name: str, config: Any) -> None:
    """Replace an empty stack with an empty `Params4bit` that has the settings of `config`."""
    module.expert_states = {}
    module._parameters[name] = library().nn.Params4bit(
        module._parameters[name].data,
        compress_statistics=config.bnb_4bit_use_double_quant,
        quant_type=config.bnb_4bit_quant_type,
        quant_storage=config.bnb_4bit_quant_storage,
    )


def quantize(stack: Tensor, empty: nn.Parameter) -> nn.Parameter:
    """Quantize a stack that transformers has loaded in full, with the settings of the `empty` parameter."""
    settings = {"blocksize": empty.blocksize, "quant_type": empty.quant_type}
    pieces = [library().functional.quantize_4bit(piece, **settings) for piece in stack.reshape(-1).split(_PIECE)]
    data = torch.cat([codes.view(-1) for codes, _ in pieces])
    scales = torch.cat([state.absmax for _, state in pieces])
    state = library().functional.QuantState(scales, stack.shape, pieces[0][1].code, dtype=stack.dtype, **settings)
    if empty.compress_statistics:
        state.absmax = bnb_4bit.compress_scales(state, scales)
    weight = reinterpret_as(data, empty.quant_storage).view(-1, 1)
    return type(empty)(weight, **{**vars(empty), "quant_state": state, "bnb_quantized": True})


def dequantize_in_forward(module: nn.Module) -> None:
    """Finish a module whose stacks are loaded. It keeps their quant states, because FSDP replaces the parameters."""
    states = {name: bnb_4bit.quant_state(parameter) for name, parameter in module._parameters.items()}
    module.expert_states = {name: state for name, state in states.items() if state is not None}
    if module.expert_states:
        wrap_forward(module)
