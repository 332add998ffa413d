"""Decides how each merged weight is stored, for the `--format` that was asked for, and what the config must say."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from quantshard.architectures import fused_experts
from quantshard.cli.merge import fp8_format, fp8_layers, layer_names, outputs, same_format
from quantshard.cli.merge.base_values import BaseValues
from quantshard.cli.merge.dequantize import QuantizedMatrix
from quantshard.cli.merge.outputs import Output, Rounder, Weight
from quantshard.cli.merge.quantize_on_load import OnLoad
from quantshard.cli.merge.trained_model import TrainedModel
from quantshard.errors import CommandError
from quantshard.formats import modelopt
from quantshard.mapping.key_map import KeyMap

_SKIP_LISTS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
_ONLY_FOR_SERVERS = "It is for vLLM or SGLang only: unpatched transformers would load its experts wrongly."
_Weights = Mapping[str, Weight]


class Result(NamedTuple):
    """The tensors to write, and what the config and the user must be told of them."""

    outputs: list[Output]
    format_name: str | None = None
    """None if nothing is quantized."""
    quantization_config: dict[str, Any] | None = None
    """Replaces the base's. If it is None in a quantized result, the base's settings and their files are kept."""
    skipped: Mapping[str, list[str]] = {}
    """Lists of unquantized layers to set in the base's quantization config, by the setting's name."""
    note: str = ""


class Builder:
    """Builds the `Result` in `output_format`: "16bit", "same" or "fp8"."""

    def __init__(self, output_format: str, base: BaseValues, trained: TrainedModel, rounder: Rounder) -> None:
        self._format, self._base, self._trained, self._rounder = output_format, base, trained, rounder
        was_quantized = bool(base.stored_format or base.on_load)
        self.is_quantized = output_format == "fp8" or (output_format == "same" and was_quantized)

    def build(self, weights: _Weights) -> Result:
        base = self._base
        if not self.is_quantized:
            return Result(self._unquantized(weights))
        is_in_fp8 = base.stored_format and all(map(_is_fp8, base.decoded.matrices.values()))
        if self._format == "fp8" and not is_in_fp8:
            has_fp4_experts = base.settings.get("expert_dtype") == "fp4"
            return self._with_fp8_experts(weights) if has_fp4_experts else self._fp8(weights)
        if base.on_load and not base.stored_format:
            return self._as_loaded(weights, base.on_load)
        return self._as_stored(weights, {})

    @functools.cached_property
    def _key_map(self) -> KeyMap:
        """That of the class which the config names. The adapter may have been trained on only its text model."""
        trained = self._trained
        if trained.model_class is not None and not trained.has_new_head:
            with contextlib.suppress(CommandError):
                return trained.base.build(trained.fields, None)
        return trained.key_map

    def _unquantized_layers(self, quantized: Collection[str]) -> list[str]:
        """The other linear layers, under their names in either class."""
        key_maps = {self._key_map, self._trained.key_map}
        return sorted({name for key_map in key_maps for name in layer_names.unquantized(key_map, quantized)})

    def _unquantized(self, weights: _Weights, other_than: Iterable[str] = ()) -> list[Output]:
        taken = set(other_than)
        return [outputs.unquantized(key, weight, self._rounder) for key, weight in weights.items() if key not in taken]

    def _stored_matrices(self, weights: _Weights) -> dict[str, QuantizedMatrix]:
        """The base's quantized matrices, by the output's keys."""
        known = self._base.decoded.matrices
        found = {key: known[weight.before] for key, weight in weights.items() if weight.before in known}
        for key in (matrix.stored.key for matrix in known.values()):
            if key in weights and key not in found:
                raise CommandError(f"the adapter has resized {key}, which is quantized. Use --format 16bit.")
        return found

    def _as_stored(self, weights: _Weights, converted: Mapping[str, Output]) -> Result:
        """The base's own format, but for the matrices that are `converted`."""
        base, matrices = self._base, self._stored_matrices(weights)
        kept = {key: matrix for key, matrix in matrices.items() if key not in converted}
        result = [*self._unquantized(weights, matrices), *same_format.stored(weights, kept, self._rounder)]
        result += [*converted.values(), *(outputs.copy({key: each}) for key, each in base.decoded.unused.items())]

        return Result(
            result, base.stored_format, None, self._skip_lists(weights, matrices), _experts_note(base.on_load)
        )

    def _skip_lists(self, weights: _Weights, quantized: Collection[str]) -> dict[str, list[str]]:
        """The base's lists of unquantized layers that must change, to have a new or an untied head."""
        settings, layers = self._base.settings, layer_names.linear_layers(self._trained.key_map)
        new_keys = weights.keys() - {*quantized, *self._base.decoded.tensors}
        new = {name for name in layers if f"{name}.weight" in new_keys}
        if new and settings.get("quant_method") == "bitsandbytes":  # A list replaces its defaults.
            return {"llm_int8_skip_modules": self._unquantized_layers(quantized)}
        lists = {name: each for name in _SKIP_LISTS if isinstance(each := settings.get(name), list)}
        if settings.get("quant_method") == "compressed-tensors":  # The others leave out a head by default.
            lists.setdefault("ignore", [])
        return {name: sorted(new.union(each)) for name, each in lists.items() if not new <= set(each)}

    def _as_loaded(self, weights: _Weights, on_load: OnLoad) -> Result:
        """A checkpoint in the format that the load quantized to."""
        layers = {
            key: on_load.layers[weight.before] for key, weight in weights.items() if weight.before in on_load.layers
        }
        if not layers:
            raise CommandError(f"no layer of this model can be stored in {on_load.how}. Use --format fp8 or 16bit.")
        settings, weights = dict(on_load.how.settings), dict(weights)
        skipped = self._unquantized_layers(layers)
        if on_load.how.format.has_own_layers:
            skipped += self._split_llama4_experts(weights)
            settings.pop("blocksize", None)
            settings.setdefault("bnb_4bit_compute_dtype", str(on_load.how.dtype).removeprefix("torch."))
            settings |= {"llm_int8_skip_modules": skipped, "bnb_4bit_quant_storage": "uint8"}
        else:
            settings["modules_to_not_convert"] = skipped
        result = self._unquantized(weights, layers)
        result += [
            same_format.quantized_on_load(key, weights[key], each, self._rounder) for key, each in layers.items()
        ]
        return Result(result, str(on_load.how), settings, note=_experts_note(on_load))

    def _split_llama4_experts(self, weights: dict[str, Weight]) -> list[str]:
        """In a bitsandbytes checkpoint, transformers reads these as separate layers. Returns their modules' paths."""
        found = fused_experts(self._key_map.model)
        stacks = {f"{path}.{name}": each for path, each, name in found if type(each).__name__ == "Llama4TextExperts"}
        for key in [key for key, weight in weights.items() if stacks and len(weight.tensor.shape) == 3]:
            if (module := stacks.get(self._key_map.target(key).key)) is not None:
                weights |= layer_names.experts_apart(self._key_map, key, weights.pop(key), module)
        modules = (item for key_map in (self._key_map, self._trained.key_map) for item in key_map.modules.items())
        return sorted({path for path, each in modules if type(each).__name__ == "Llama4TextExperts"})

    def _fp8(self, weights: _Weights) -> Result:
        chosen, rest = fp8_layers.select(self._key_map, weights)
        result = self._unquantized(rest) + [fp8_format.by_row(*each, self._rounder) for each in chosen.items()]
        note = "" if fp8_layers.transformers_opens(self._key_map, chosen) else _ONLY_FOR_SERVERS
        return Result(result, "FP8", fp8_layers.quantization_config(self._unquantized_layers(chosen), rest), note=note)

    def _with_fp8_experts(self, weights: _Weights) -> Result:
        """Servers read DeepSeek-V4 only in its own layout, which also allows for experts in FP8."""
        settings = {
            key: each for key, each in self._base.settings.items() if key not in (*modelopt.KEYS, "moe_quant_algo")
        }
        rows, columns = settings.get("weight_block_size") or (128, 128)
        converted = {
            key: fp8_format.by_block(key, weights[key], self._rounder, (rows, columns))
            for key, matrix in self._stored_matrices(weights).items()
            if not _is_fp8(matrix)
        }
        result = self._as_stored(weights, converted)
        return Result(result.outputs, "FP8", {**settings, **result.skipped, "expert_dtype": "fp8"})


def _is_fp8(matrix: QuantizedMatrix) -> bool:
    return bool(matrix.packing.parts[0].dtype == torch.float8_e4m3fn)


def _experts_note(on_load: OnLoad | None) -> str:
    if not (on_load and on_load.has_experts):
        return ""
    return (
        f"The experts are in 16 bits, since transformers cannot open them in {on_load.how}. --format fp8 halves them."
    )
