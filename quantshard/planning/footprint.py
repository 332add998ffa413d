"""A model's sizes in bytes, once it is quantized."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from quantshard import core
from quantshard.errors import CommandError
from quantshard.planning import quantized_layers

_STORAGE_DTYPES = ("uint8", "int8", "float16", "bfloat16", "float32", "float64")
"""Those that `BitsAndBytesConfig` takes."""


@dataclass(frozen=True)
class Quantization:
    bits: int
    double_quant: bool
    storage: str
    dtype: str
    quantize_experts: bool


@dataclass(frozen=True)
class Footprint:
    quantization: Quantization
    parameters: int
    packed: float = 0
    scales: float = 0
    floats: float = 0
    """Everything that stock leaves unquantized, fused experts included."""
    experts: float = 0
    experts_quantized: float = 0
    largest_source: float = 0
    """The largest tensor that stock holds unquantized on its way in."""
    format_name: str = ""
    """Unless it is bitsandbytes'."""
    largest_unit: float = 0
    """The largest FSDP unit: a layer, or all that lies outside the layers."""
    by_key: Mapping[str, tuple[float, float]] = field(default_factory=dict, compare=False)
    """The bytes of each packed parameter, and of its scales."""
    is_prequantized: bool = False
    float_stacks: tuple[tuple[int, float], ...] = ()
    """For each stack of experts that stock leaves unquantized: the number of experts, and its bytes."""

    @property
    def patched_bytes(self) -> float:
        whole = self.packed + self.scales + self.floats
        return whole + self.experts_quantized - self.experts if self.experts_quantized else whole


def measure(model: Any, saved: dict[str, Any], quantization: Quantization, eetq: bool) -> Footprint:
    """`model` is on the meta device, and `saved` is its checkpoint's quantization config."""
    quantization, weights, settings = _settings_for(saved, quantization, eetq)
    footprint = functools.partial(weights.footprint, settings=settings)
    format_name = weights.name if isinstance(weights, core.LayerFormat) else ""
    if quantization.quantize_experts and not format_name and quantization.bits == 8:
        raise CommandError("--quantize-experts needs --bits 4, or --eetq")
    width = 4 if quantization.dtype == "float32" else 2
    if format_name:
        has_experts = quantization.quantize_experts or not weights.packs_while_loading
        quantized = quantized_layers.of_format(model, weights, settings, has_experts)
    else:
        quantized = {weight: footprint(weight.shape) for weight in quantized_layers.of_bitsandbytes(model, settings)}

    sizes = dict.fromkeys(["packed", "scales", "floats", "experts", "experts_quantized", "largest_source"], 0.0)
    stacks = {module.get_parameter(own) for _, module, own in core.fused_experts(model)}
    units: dict[str, float] = {}
    by_key: dict[str, tuple[float, float]] = {}
    for path, parameter in model.named_parameters():
        count, parts = parameter.numel(), path.split(".")
        size = count * width
        if parameter in quantized:
            sizes["largest_source"] = max(sizes["largest_source"], size)
            packed, scales = by_key[path] = quantized[parameter]
            sizes["packed"] += packed
            sizes["scales"] += scales
            size = packed + scales
        else:
            sizes["floats"] += size
            if parameter in stacks:
                sizes["largest_source"] = max(sizes["largest_source"], size)
                sizes["experts"] += size
                if quantization.quantize_experts and not format_name:
                    by_key[path] = footprint(parameter.shape)
                    size = sum(by_key[path])
                    sizes["experts_quantized"] += size
        depth = next((index + 1 for index, part in enumerate(parts) if part.isdigit()), 0)
        layer = ".".join(parts[:depth])
        units[layer] = units.get(layer, 0) + size
    if not units:
        raise CommandError("the config describes a model with no weights")
    total = sum(parameter.numel() for parameter in model.parameters())
    return Footprint(
        quantization,
        total,
        **sizes,
        format_name=format_name,
        largest_unit=max(units.values()),
        by_key=by_key,
        is_prequantized=bool(saved),
        float_stacks=tuple((len(each), each.numel() * width) for each in stacks if each not in quantized),
    )


def _settings_for(saved: dict[str, Any], chosen: Quantization, eetq: bool) -> tuple[Quantization, Any, dict[str, Any]]:
    """A pre-quantized checkpoint's own settings win, as they do in `from_pretrained`. With the format."""
    asked = {f"load_in_{chosen.bits}bit": True, "bnb_4bit_use_double_quant": chosen.double_quant}
    settings = saved or ({"quant_method": "eetq"} if eetq else asked)
    if isinstance(weights := core.format_for(settings), core.LayerFormat):
        chosen = replace(chosen, bits=weights.bits(settings), double_quant=False, storage="uint8")
    elif saved:
        bits, double_quant = 8 if saved.get("load_in_8bit") else 4, bool(saved.get("bnb_4bit_use_double_quant"))
        if (storage := saved.get("bnb_4bit_quant_storage") or "uint8") not in _STORAGE_DTYPES:
            raise CommandError(f"the config has {storage!r} for bnb_4bit_quant_storage, which is not a storage dtype")
        chosen = replace(chosen, bits=bits, double_quant=double_quant, storage=storage)
    return chosen, weights, settings
