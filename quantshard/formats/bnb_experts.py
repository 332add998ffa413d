"""A stack of experts in bitsandbytes' 4 bits. Its kernels index with 32 bits, so they get a few experts at a time.

The bytes and scales are those of quantizing the stack in one piece. `bitsandbytes.nn.parametrize` does not serve here:
it moves the parameter into a child module that an engine gathers too late for backward, and decodes all of it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quantshard import core
from quantshard.core import experts, ranges
from quantshard.formats import bnb_4bit
from quantshard.patch import Proceed

_PIECE = 2**27


@dataclass(frozen=True)
class _Stack:
    state: Any
    is_column_major = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.state.shape)

    @property
    def nbytes(self) -> int:
        return ranges.ceil_div(self.state.shape.numel(), 2)

    @property
    def dtype(self) -> torch.dtype:
        return self.state.dtype

    def fill(self, matrices: Tensor, data: Tensor, first: int) -> None:
        bnb_4bit.decode_into(matrices, self.state, data, first * self.state.shape[1] * self.state.shape[2])


def fused_experts(model: nn.Module, skipped: list[str] | None = None) -> Iterator[tuple[nn.Module, str]]:
    """(module, name) of each stack outside the `skipped` modules."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    return ((module, name) for path, module, name in core.fused_experts(model) if should_convert_module(path, skipped))


def mark_for_quantization(module: nn.Module, name: str, config: Any) -> None:
    from bitsandbytes.nn import Params4bit

    module.expert_states = {}
    module._parameters[name] = Params4bit(
        module._parameters[name].data,
        compress_statistics=config.bnb_4bit_use_double_quant,
        quant_type=config.bnb_4bit_quant_type,
        quant_storage=config.bnb_4bit_quant_storage,
    )


def quantize(stack: Tensor, empty: nn.Parameter) -> nn.Parameter:
    """For a stack that transformers has loaded whole."""
    from bitsandbytes.functional import QuantState, quantize_4bit

    settings = {"blocksize": empty.blocksize, "quant_type": empty.quant_type}
    pieces = [quantize_4bit(piece, **settings) for piece in stack.reshape(-1).split(_PIECE)]
    data = torch.cat([codes.view(-1) for codes, _ in pieces])
    scales = torch.cat([state.absmax for _, state in pieces])
    state = QuantState(scales, stack.shape, pieces[0][1].code, dtype=stack.dtype, **settings)
    if empty.compress_statistics:
        state.absmax = bnb_4bit.compress_scales(state, scales)
    weight = core.as_words(data, empty.quant_storage).view(-1, 1)
    return type(empty)(weight, **{**vars(empty), "quant_state": state, "bnb_quantized": True})


def dequantize_in_forward(module: nn.Module) -> None:
    # The module keeps the states, because FSDP replaces the parameters.
    states = {name: bnb_4bit.quant_state(parameter) for name, parameter in module._parameters.items()}
    module.expert_states = {name: state for name, state in states.items() if state is not None}
    if module.expert_states:
        core.use_stacks(module, {name: _Stack(state) for name, state in module.expert_states.items()})


def _forward(module: nn.Module, forward: Proceed, *args: object, **kwargs: object) -> object:
    """Models that earlier releases pickled call this."""
    module.packed_stacks = {name: _Stack(state) for name, state in module.expert_states.items()}
    return experts.forward(module, forward, *args, **kwargs)
