"""A model's sizes in bytes, once it is quantized."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from quantshard.architectures import fused_experts, is_kept_in_float32
from quantshard.checkpoint import Stored
from quantshard.cli.plan.setup import Quantization
from quantshard.errors import CommandError
from quantshard.formats import Format, Packing, format_for
from quantshard.mapping.completeness import require_parameters
from quantshard.mapping.key_map import key_map_for
from quantshard.mapping.packings import Packer, refuse_dequantizing
from quantshard.mapping.stored_weights import PER_EXPERT, StoredWeight, stored_weights
from quantshard.mapping.undecoded import refuse_undecoded
from quantshard.patching.requirements import is_installed

_STORAGE_DTYPES = ("uint8", "int8", "float16", "bfloat16", "float32", "float64")
"""The storage dtypes that `BitsAndBytesConfig` takes."""


@dataclass(frozen=True)
class Footprint:
    """A quantized model's number of `parameters`, and its unsharded sizes in bytes."""

    quantization: Quantization
    quant_format: Format
    parameters: int
    packed: float
    scales: float
    floats: float
    """Everything that stock leaves unquantized, fused experts included."""
    experts: float
    """The fused experts among those floats."""
    experts_quantized: float
    """The same experts after --quantize-experts, or 0 without it."""
    largest_source: float
    """The largest tensor that stock holds unquantized during a load."""
    largest_unit: float
    """The largest FSDP unit: a layer, or all that lies outside the layers."""
    by_key: Mapping[str, tuple[float, float]] = field(compare=False)
    """The bytes of each packed parameter, and of its scales."""
    is_prequantized: bool
    float_stacks: tuple[tuple[int, float], ...]
    """For each stack of experts that stock leaves unquantized: the number of experts, and its bytes."""
    fused_scales: float
    """The scales and zero points of packed stacks that have them after the codes of all experts."""
    is_causal_lm: bool

    @property
    def format_name(self) -> str:
        """The format's name, or "" for bitsandbytes."""
        return "" if self.quant_format.has_own_layers else self.quant_format.name

    @property
    def patched_bytes(self) -> float:
        """The full model's size when quantshard loads it."""
        saved = self.experts - self.experts_quantized if self.experts_quantized else 0
        return self.packed + self.scales + self.floats - saved


def measure(model: Any, saved: dict[str, Any], headers: Stored, quantization: Quantization, eetq: bool) -> Footprint:
    """The sizes of a meta-device model, whose quantized weights are found as the load finds them.

    `saved` is the checkpoint's quantization config, and `headers` describes its tensors. Either may be empty.
    """
    quantization, quant_format, settings = _settings_for(saved, quantization, eetq)
    if quantization.quantize_experts and quant_format.has_own_layers and quantization.bits == 8:
        raise CommandError("--quantize-experts needs --bits 4, or --eetq")
    if not (quant_format.has_own_layers or is_installed("transformers>=5")):
        raise CommandError(f"sharding {quant_format.name} needs transformers 5")
    key_map, itemsize = key_map_for(model), 4 if quantization.dtype == "float32" else 2
    packer = Packer(key_map, quant_format, settings)
    if not saved:
        refuse_undecoded(key_map, headers, has_decoder=False)
    if is_packed := bool(saved) and not quant_format.has_own_layers:
        refuse_dequantizing(quant_format, saved)
    weights = list(stored_weights(key_map, headers, quant_format, settings)) if is_packed or not saved else []
    if is_packed and headers:
        found = list(packer.from_quantized(weights))
    else:
        found = list(packer.from_config(quantization.quantize_experts or not quant_format.quantizes_on_load))
    if weights:
        require_parameters(key_map, headers, weights, [each.weight for each in found if is_packed])
    by_key = {weight.key: _bytes_of(packing) for weight, packing, _ in found}

    parameters = dict(model.named_parameters())
    if not parameters:
        raise CommandError("the config describes a model with no weights")
    widened = {key for key in parameters if is_kept_in_float32(model, key, quantization.dtype == "float16")}
    unquantized = {key: each.numel() * (4 if key in widened else itemsize) for key, each in parameters.items()}
    stacks = {module.get_parameter(name) for _, module, name in fused_experts(model)}
    experts = {key for key, parameter in parameters.items() if parameter in stacks}
    # Stock bitsandbytes leaves experts in 16 bits, even where quantize_experts does not.
    packed = (by_key.keys() & parameters.keys()) - (experts if quant_format.has_own_layers else set())
    by_layer = defaultdict[str, float](float)
    for key, size in unquantized.items():
        layer = re.match(r"(.*?\.)??\d+(\.|$)", key)  # Up to the first index, as in "model.layers.3."
        by_layer[layer[0] if layer else ""] += sum(by_key.get(key, [size]))
    return Footprint(
        quantization,
        quant_format,
        parameters=sum(parameter.numel() for parameter in parameters.values()),
        packed=sum(by_key[key][0] for key in packed),
        scales=sum(by_key[key][1] for key in packed),
        floats=sum(size for key, size in unquantized.items() if key not in packed),
        experts=sum(unquantized[key] for key in experts - packed),
        experts_quantized=sum(sum(by_key.get(key, ())) for key in experts - packed),
        largest_source=max((unquantized[key] for key in experts | packed), default=0),
        largest_unit=max(by_layer.values()),
        by_key=by_key,
        is_prequantized=bool(saved),
        float_stacks=tuple((len(parameters[key]), unquantized[key]) for key in sorted(experts - packed)),
        fused_scales=sum(
            each.nbytes - len(each.parts[0].span) for weight, each, _ in found if _is_fused(weight, each)
        ),
        is_causal_lm=_is_causal_lm(model),
    )


def _is_causal_lm(model: Any) -> bool:
    """Whether the model is a decoder with a head that predicts the next token."""
    # A model's own code may predate the mixin that `can_generate` looks for.
    generates = model.can_generate() or type(model).__name__.endswith("ForCausalLM")
    if not generates or getattr(model.config, "is_encoder_decoder", False):
        return False
    return model.base_model is not model and model.get_output_embeddings() is not None


def _is_fused(weight: StoredWeight, packing: Packing) -> bool:
    """Whether the weight is a stack whose packing has tensors that cover all experts."""
    # The load cuts Step-3.7's separate stacks by expert. From a config alone, only their key shows this.
    is_by_expert = weight.projections or PER_EXPERT.fullmatch(key := weight.matrices[0].key) or ".gate_proj." in key
    return weight.is_stack and not (is_by_expert or packing.format.has_own_layers)


def _bytes_of(packing: Packing) -> tuple[float, float]:
    """The size of a packed weight, and of the scales that its library keeps beside it."""
    size = len(packing.parts[0].span) if packing.format.has_own_layers else packing.nbytes
    return size, packing.nbytes - size


def _settings_for(saved: dict[str, Any], chosen: Quantization, eetq: bool) -> tuple[Quantization, Any, dict[str, Any]]:
    """The options in effect, the format, and its quantization config.

    A pre-quantized checkpoint's own settings override the chosen ones, as they do in `from_pretrained`.
    """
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
