"""A model's sizes in bytes, once it is quantized."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from quantshard.architectures import fused_experts
from quantshard.checkpoint import Stored
from quantshard.errors import CommandError
from quantshard.formats import Format, Packing, format_for
from quantshard.mapping.key_map import key_map_for
from quantshard.mapping.packings import Packer
from quantshard.mapping.stored_weights import stored_weights
from quantshard.mapping.undecoded import refuse_undecoded
from quantshard.patching.requirements import installed_versions, satisfied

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
    quant_format: Format
    parameters: int
    packed: float = 0
    scales: float = 0
    floats: float = 0
    """Everything that stock leaves unquantized, fused experts included."""
    experts: float = 0
    experts_quantized: float = 0
    largest_source: float = 0
    """The largest tensor that stock holds unquantized on its way in."""
    largest_unit: float = 0
    """The largest FSDP unit: a layer, or all that lies outside the layers."""
    by_key: Mapping[str, tuple[float, float]] = field(default_factory=dict, compare=False)
    """The bytes of each packed parameter, and of its scales."""
    is_prequantized: bool = False
    float_stacks: tuple[tuple[int, float], ...] = ()
    """For each stack of experts that stock leaves unquantized: the number of experts, and its bytes."""

    @property
    def format_name(self) -> str:
        """Empty for bitsandbytes."""
        return "" if self.quant_format.has_own_layers else self.quant_format.name

    @property
    def patched_bytes(self) -> float:
        whole = self.packed + self.scales + self.floats
        return whole + self.experts_quantized - self.experts if self.experts_quantized else whole


def measure(model: Any, saved: dict[str, Any], headers: Stored, quantization: Quantization, eetq: bool) -> Footprint:
    """`model` is on the meta device. `saved` is its checkpoint's quantization config, and `headers` may be empty."""
    quantization, quant_format, settings = _settings_for(saved, quantization, eetq)
    if quantization.quantize_experts and quant_format.has_own_layers and quantization.bits == 8:
        raise CommandError("--quantize-experts needs --bits 4, or --eetq")
    if not (quant_format.has_own_layers or satisfied("transformers>=5", installed_versions())):
        raise CommandError(f"sharding {quant_format.name} needs transformers 5")
    key_map, width = key_map_for(model), 4 if quantization.dtype == "float32" else 2
    packer = Packer(key_map, quant_format, settings)
    if not saved:
        refuse_undecoded(key_map, headers, has_decoder=False)
    if saved and headers and not quant_format.has_own_layers:
        found = packer.from_quantized(stored_weights(key_map, headers, quant_format))
    else:
        found = packer.from_config(with_experts=quantization.quantize_experts or not quant_format.quantizes_on_load)
    by_key = {weight.key: _bytes_of(packing) for weight, packing, _ in found}

    sizes = dict.fromkeys(["packed", "scales", "floats", "experts", "experts_quantized", "largest_source"], 0.0)
    stacks = {module.get_parameter(own) for _, module, own in fused_experts(model)}
    units, float_stacks = dict[str, float](), list[tuple[int, float]]()
    for path, parameter in model.named_parameters():
        count, parts = parameter.numel(), path.split(".")
        size = count * width
        is_float = path not in by_key or (parameter in stacks and quant_format.has_own_layers)
        if path in by_key or parameter in stacks:
            sizes["largest_source"] = max(sizes["largest_source"], size)
        if is_float:  # Stock leaves experts in 16 bits, even where quantize_experts does not.
            sizes["floats"] += size
            if parameter in stacks:
                float_stacks.append((len(parameter), size))
                sizes["experts"] += size
                sizes["experts_quantized"] += sum(by_key.get(path, ()))
        else:
            sizes["packed"] += by_key[path][0]
            sizes["scales"] += by_key[path][1]
        depth = next((index + 1 for index, part in enumerate(parts) if part.isdigit()), 0)
        layer = ".".join(parts[:depth])
        units[layer] = units.get(layer, 0) + sum(by_key.get(path, [size]))
    if not units:
        raise CommandError("the config describes a model with no weights")
    total = sum(parameter.numel() for parameter in model.parameters())
    return Footprint(
        quantization,
        quant_format,
        total,
        **sizes,
        largest_unit=max(units.values()),
        by_key=by_key,
        is_prequantized=bool(saved),
        float_stacks=tuple(float_stacks),
    )


def _bytes_of(packing: Packing) -> tuple[float, float]:
    """The size of a packed weight, and of the scales that its library keeps beside it."""
    size = len(packing.parts[0].span) if packing.format.has_own_layers else packing.nbytes
    return size, packing.nbytes - size


def _settings_for(saved: dict[str, Any], chosen: Quantization, eetq: bool) -> tuple[Quantization, Any, dict[str, Any]]:
    """A pre-quantized checkpoint's own settings win, as they do in `from_pretrained`. With the format."""
    asked = {f"load_in_{chosen.bits}bit": True, "bnb_4bit_use_double_quant": chosen.double_quant}
    settings = saved or ({"quant_method": "eetq"} if eetq else asked)
    quant_format: Any = format_for(settings)
    if not quant_format.has_own_layers:
        chosen = replace(chosen, bits=quant_format.bits(settings), double_quant=False, storage="uint8")
    elif saved:
        bits, double_quant = quant_format.bits(saved), bool(saved.get("bnb_4bit_use_double_quant"))
        if (storage := saved.get("bnb_4bit_quant_storage") or "uint8") not in _STORAGE_DTYPES:
            raise CommandError(f"the config has {storage!r} for bnb_4bit_quant_storage, which is not a storage dtype")
        chosen = replace(chosen, bits=bits, double_quant=double_quant, storage=storage)
    return chosen, quant_format, settings
