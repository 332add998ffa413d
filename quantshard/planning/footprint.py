"""A model's sizes in bytes, once it is quantized."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from quantshard import releases
from quantshard.empty_model import empty_model
from quantshard.planning import PlanError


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

    @property
    def patched_bytes(self) -> float:
        whole = self.packed + self.scales + self.floats
        return whole + self.experts_quantized - self.experts if self.experts_quantized else whole


def measure(name: str, quantization: Quantization, trust_remote_code: bool, eetq: bool = False) -> Footprint:
    from quantshard import core

    model = empty_model(name, trust_remote_code)
    quantization, weights, settings = _settings_in(model.config, quantization, eetq)
    footprint = functools.partial(weights.footprint, settings=settings)
    format_name = weights.name if isinstance(weights, core.LayerFormat) else ""
    if quantization.quantize_experts and not format_name and quantization.bits == 8:
        raise PlanError("--quantize-experts needs --bits 4, or --eetq")
    width = 4 if quantization.dtype == "float32" else 2
    if format_name:
        has_experts = quantization.quantize_experts or not weights.packs_while_loading
        quantized = _packed_weights(model, weights, settings, has_experts)
    else:
        quantized = {weight: footprint(weight.shape) for weight in _quantized_weights(model)}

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
        raise PlanError(f"the config of {name} describes a model with no weights")
    total = sum(parameter.numel() for parameter in model.parameters())
    return Footprint(
        quantization,
        total,
        **sizes,
        format_name=format_name,
        largest_unit=max(units.values()),
        by_key=by_key,
        is_prequantized=bool(_saved_settings(model.config)),
    )


def _saved_settings(config: Any) -> Any:
    holders = config, getattr(config, "text_config", None)
    return next(filter(None, (getattr(each, "quantization_config", None) for each in holders)), None)


def _settings_in(config: Any, chosen: Quantization, eetq: bool) -> tuple[Quantization, Any, dict[str, Any]]:
    """A pre-quantized checkpoint's own settings win, as they do in `from_pretrained`. With the format."""
    from quantshard import core, formats  # noqa: F401

    saved = _saved_settings(config)
    asked = {f"load_in_{chosen.bits}bit": True, "bnb_4bit_use_double_quant": chosen.double_quant}
    settings = saved or ({"quant_method": "eetq"} if eetq else asked)
    if (weights := core.format_for(settings)) is None:
        names = core.format_names()
        method = settings.get("quant_method", "a method that its config does not name")
        raise PlanError(f"this model is quantized with {method}; only {names} weights are sharded")
    if isinstance(weights, core.LayerFormat):
        try:
            weights.check(settings)
        except core.NotCoveredError as error:
            raise PlanError(f"{error} is not sharded") from error
        except ValueError as error:
            raise PlanError(str(error)) from error
        chosen = replace(chosen, bits=weights.bits(settings), double_quant=False, storage="uint8")
    elif saved:
        bits, double_quant = 8 if saved.get("load_in_8bit") else 4, bool(saved.get("bnb_4bit_use_double_quant"))
        chosen = replace(
            chosen, bits=bits, double_quant=double_quant, storage=saved.get("bnb_4bit_quant_storage", "uint8")
        )
    return chosen, weights, settings


def _packed_weights(
    model: Any, weights: Any, settings: dict[str, Any], has_experts: bool
) -> dict[Any, tuple[float, float]]:
    """The bytes of each, and none for scales: those are among them."""
    from quantshard import core

    if not releases.satisfied("transformers>=5", releases.installed_versions()):
        raise PlanError(f"sharding {weights.name} needs transformers 5")
    sites = weights.expected(model, core.linear_sites(model, settings))
    try:
        found = {model.get_submodule(site.names[0]).weight: site for site in sites}
        for path, module, name in core.fused_experts(model) if has_experts else ():
            count, *shape = (stack := module.get_parameter(name)).shape
            outputs, inputs = reversed(shape) if core.has_inputs_first(module) else shape
            site = core.Site(core.stack_names(path, name), outputs, inputs, settings, count)
            found |= {stack: site} if weights.packs_stack(model, site) else {}
        return {weight: (weights.packing(site, None).nbytes, 0) for weight, site in found.items()}
    except ValueError as error:
        raise PlanError(str(error)) from error


def _quantized_weights(model: Any) -> set[Any]:
    """transformers quantizes the linear layers, except the head and those that the model keeps in float32."""
    kept = set(list(model.parameters())[-1:])
    kept.add(getattr(model.get_output_embeddings(), "weight", None))
    in_float32 = set(model._keep_in_fp32_modules or ())
    linear = [
        (path, module) for path, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")
    ]
    return {module.weight for path, module in linear if not in_float32 & set(path.split("."))} - kept
