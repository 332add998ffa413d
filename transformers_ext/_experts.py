"""Finds the fused expert weights of a mixture-of-experts model."""

from collections.abc import Iterator
from typing import Any

import torch


def is_4bit(quantizer: Any) -> bool:
    return bool(getattr(quantizer.quantization_config, "load_in_4bit", False))


def fused_experts(model: torch.nn.Module, skipped: list[str] | None = None) -> Iterator[tuple[Any, str]]:
    """(module, name) of each weight that stacks one matrix per expert, outside the `skipped` modules."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    for path, module in model.named_modules():
        if "Experts" in type(module).__name__ and should_convert_module(path, skipped):
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter.ndim == 3:
                    yield module, name
