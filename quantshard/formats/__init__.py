"""The quantized weight formats, one module each, and the lookup of a config's or a weight's format."""

from typing import Any

from torch import Tensor, nn

from quantshard.formats import (
    auto_round,
    awq,
    bnb_4bit,
    bnb_8bit,
    compressed_tensors,
    deepseek_v4,
    eetq,
    fbgemm_fp8,
    fp8,
    gptq,
    modelopt,
    mxfp4,
    mxfp8,
)
from quantshard.formats.base import Decoder, Format, NotCoveredError, Selection, Settings, Site
from quantshard.formats.packing import ALIGNMENT, FLOATS, REGROUPED_SCALES, Packing, Parts
from quantshard.formats.scales import ScaleBuffer, Scales

FORMATS: list[Format] = [
    bnb_4bit.Bnb4Bit(),
    bnb_8bit.Bnb8Bit(),
    awq.Awq(),
    gptq.Gptq(),
    auto_round.AutoRound(),
    deepseek_v4.DeepSeekV4(),  # Before FP8, whose `quant_method` it has.
    fp8.Fp8(),
    fbgemm_fp8.FbgemmFp8(),
    modelopt.ModelOpt(),
    compressed_tensors.CompressedTensors(),
    eetq.Eetq(),
    mxfp4.Mxfp4(),
    mxfp8.Mxfp8(),
]
MODELOPT_FILE = "hf_quant_config.json"
"""Where ModelOpt keeps its settings. It counts if config.json has no quantization config."""


def completed(settings: Settings, config: Settings) -> dict[str, Any]:
    """A stored quantization config with what it implies, given the fields of the model's `config`."""
    method = settings.get("quant_method") or settings.get("method")
    result = {**settings, **({"quant_method": method.lower()} if isinstance(method, str) else {})}
    for each in FORMATS if settings else ():
        result |= each.implied_settings(result, config)
    return result


def format_for(settings: Settings) -> Format | None:
    """The format that a quantization config asks for."""
    return next((each for each in FORMATS if each.handles(settings)), None)


def format_of(holder: Tensor | nn.Module | None) -> Format | None:
    """The format of a quantized weight, or of a linear layer that has one."""
    return None if holder is None else next((each for each in FORMATS if each.is_packed(holder)), None)


def format_owning(parameter: Tensor) -> Format | None:
    """The format whose class of parameter this is, even if it has not been quantized yet."""
    return next((each for each in FORMATS if each.owns(parameter)), None)


def is_packed(holder: Tensor | nn.Module | None) -> bool:
    """Whether a tensor, or a linear layer's weight, holds quantized bytes and not numbers."""
    return format_of(holder) is not None


def has_packed(model: nn.Module) -> bool:
    return any(map(is_packed, model.parameters()))


def format_names() -> str:
    """All formats' names, for a message."""
    return f"{', '.join(each.name for each in FORMATS[:-1])} and {FORMATS[-1].name}"
