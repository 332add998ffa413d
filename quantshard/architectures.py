"""Recognises the kinds of module that transformers' models are made of. It goes by class names, so imports none."""

from collections.abc import Iterator
from typing import Any

from torch import nn


def is_plain_linear(module: Any) -> bool:
    """Whether it computes `x @ weight.T + bias`. Some subclasses of `nn.Linear`, such as routers, do not."""
    is_linear = isinstance(module, nn.Linear)
    return is_linear and (type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear")


def is_experts(module: object) -> bool:
    return "Experts" in type(module).__name__


def fused_experts(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """(path, module, name) of each unquantized stack: a 3-D parameter with one matrix for each expert."""
    for path, module in model.named_modules():
        names = [name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3]
        yield from ((path, module, name) for name in names if is_experts(module))


def is_transposed(module: object) -> bool:
    """Whether the module keeps its matrices as (in, out), where `nn.Linear` has (out, in)."""
    return bool(getattr(module, "is_transposed", type(module).__name__ in ("Llama4TextExperts", "Conv1D")))
