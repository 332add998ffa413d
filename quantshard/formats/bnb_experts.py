"""Fused experts in bitsandbytes' 4 bits, dequantized for each forward pass.

`bitsandbytes.nn.parametrize` does not serve here: it renames the parameter, moves it into a child module that an
engine gathers too late for backward, and lets autograd keep every dequantized tensor.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from quantshard import core, errors
from quantshard.formats.bnb_4bit import quant_state
from quantshard.patch import Proceed


def fused_experts(model: nn.Module, skipped: list[str] | None = None) -> Iterator[tuple[nn.Module, str]]:
    """(module, name) of each weight that stacks one matrix per expert, outside the `skipped` modules."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    for path, module in model.named_modules():
        if "Experts" in type(module).__name__ and should_convert_module(path, skipped):
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter.ndim == 3:
                    yield module, name


def mark_for_quantization(module: nn.Module, name: str, config: Any) -> None:
    from bitsandbytes.nn import Params4bit

    if module._parameters[name].numel() >= 2**31:
        raise errors.UnsupportedSetupError(
            f"{type(module).__name__}.{name} has 2^31 values or more, which bitsandbytes' kernels cannot index. "
            "Load this model without quantize_experts."
        )
    module.expert_states = {}
    module._parameters[name] = Params4bit(
        module._parameters[name].data,
        compress_statistics=config.bnb_4bit_use_double_quant,
        quant_type=config.bnb_4bit_quant_type,
        quant_storage=config.bnb_4bit_quant_storage,
    )


def dequantize_in_forward(module: nn.Module) -> None:
    # The module keeps the states, because FSDP replaces the parameters.
    states = {name: quant_state(parameter) for name, parameter in module._parameters.items()}
    module.expert_states = {name: state for name, state in states.items() if state is not None}
    module.forward = functools.partial(_forward, module, module.forward)


def _forward(module: nn.Module, forward: Proceed, *args: object, **kwargs: object) -> object:
    from bitsandbytes.functional import dequantize_4bit

    def run(*args: object) -> object:
        try:
            for name, state in module.expert_states.items():
                data = core.as_bytes(getattr(module, name))[: (state.shape.numel() + 1) // 2]
                vars(module)[name] = dequantize_4bit(data.view(-1, 1), state)  # Shadows the parameter.
            return forward(*args, **kwargs)
        finally:
            for name in module.expert_states:
                vars(module).pop(name, None)

    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)
