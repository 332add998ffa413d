"""NVIDIA's ModelOpt: FP8, NVFP4 and MX weights, with one algorithm for the model or one for each layer.

The settings are flat in config.json, and under `quantization` in hf_quant_config.json, which may be all there is.
"""

import fnmatch
import functools
import re
from collections.abc import Callable, Hashable, Iterator

import torch

from quantshard.checkpoint import Stored, is_one_byte
from quantshard.formats import small_floats
from quantshard.formats.base import Format, NotCoveredError, Settings, Site, packable
from quantshard.formats.coding import Coding, grid_of
from quantshard.formats.fp8 import Fp8
from quantshard.formats.packing import Parts
from quantshard.formats.settings import ANY_FORMAT, require_known
from quantshard.formats.small_floats import Shape

KEYS = {
    *("quant_algo", "group_size", "quantized_layers", "exclude_modules", "ignore"),
    "config_groups",  # The same again, for readers of compressed-tensors.
    *("kv_cache_quant_algo", "kv_cache_scheme", "kv_cache_quantized_layers", "kv_cache_schema_version"),
    *("kv_cache_deployment_supported", "modelopt_quant_config"),
}
_OFF = {"has_zero_point": [False], "pre_quant_scale": [False]}
_CACHE_SCALES = (*Fp8.unused, "k_bias", "v_bias")
_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.", "backbone.", "")
_PREFIX = re.compile(f"^(?:{'|'.join(map(re.escape, _PREFIXES))})")
_VISION_TOWERS = re.compile("vision_tower|vision_model|vit_large_projector")


def _by_tensor(parts: Parts, shape: Shape, size: int | None) -> Coding:
    return small_floats.fp8(parts, shape, shape, "weight_scale", [(), (1,)])


def _by_channel(parts: Parts, shape: Shape, size: int | None) -> Coding:
    return small_floats.fp8(parts, shape, (1, shape[1]), "weight_scale", [shape[:1], (shape[0], 1)])


def _by_block(parts: Parts, shape: Shape, size: int | None) -> Coding:
    rows, columns = grid_of(shape, block := (size or 128, size or 128))
    scale_key = "weight_scale_inv" if parts.has("weight_scale_inv") else "weight_scale"
    return small_floats.fp8(parts, shape, block, scale_key, [(rows, 1, columns, 1), (rows, columns)])


def _nvfp4(parts: Parts, shape: Shape, size: int | None) -> Coding:
    return small_floats.nvfp4(parts, shape, size or 16, "weight", "weight_scale_2")


def _mx(bits: int, parts: Parts, shape: Shape, size: int | None) -> Coding:
    return small_floats.mx(parts, shape, bits, "weight", "weight_scale")


_ALGORITHMS: dict[str, Callable[[Parts, Shape, int | None], Coding]] = {
    **dict.fromkeys(["FP8", "W8A16_FP8"], _by_tensor),
    "FP8_PER_CHANNEL_PER_TOKEN": _by_channel,
    **dict.fromkeys(["FP8_PB_WO", "FP8_BLOCK_SCALES"], _by_block),
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4"], _nvfp4),
    "MXFP8": functools.partial(_mx, 8),
    **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], functools.partial(_mx, 4)),
}


def describe_layer(parts: Parts, shape: Shape, recipe: Settings) -> Coding:
    """The coding of a layer whose `recipe` has its `quant_algo`, and perhaps its `group_size`."""
    coding = _ALGORITHMS[_algorithm(recipe)](parts, shape, int(recipe.get("group_size") or 0))
    parts.carry("input_scale", *_CACHE_SCALES)
    return coding


def unpacked_shape(stored: Stored) -> Shape | None:
    """The (outputs, inputs) of a `weight` in FP8, or in FP4 with two codes to an integer byte."""
    if (codes := stored.get("weight")) is None or not is_one_byte(codes):
        return None
    return codes.shape[0], codes.shape[-1] * (1 if codes.dtype.is_floating_point else 2)


def _flat(settings: Settings) -> Settings:
    return settings.get("quantization") or settings


def _algorithm(recipe: Settings) -> str:
    return (recipe.get("quant_algo") or "").upper()


def _recipes(settings: Settings) -> list[Settings]:
    flat = _flat(settings)
    return list((flat.get("quantized_layers") or {}).values()) if _algorithm(flat) == "MIXED_PRECISION" else [flat]


@functools.cache
def _exclusions(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """A regex for paths between dots. A pattern is a shell wildcard for the whole path, or some parts of a path."""
    wildcards = [fnmatch.translate(f".{each}.") for each in patterns if "*" in each]
    literals = "|".join(re.escape(each) for each in patterns if "*" not in each)
    return re.compile("|".join([*wildcards, rf".*\.(?:{literals})\."]))


def _recipe_for(site: Site) -> Settings | None:
    """The site's `quant_algo` and `group_size`. None if the config leaves it unquantized."""
    flat = _flat(site.settings)
    exclusions = _exclusions(tuple(flat.get("exclude_modules") or flat.get("ignore") or ()))
    if any(exclusions.match(f".{name}.") for name in site.names):
        return None
    if _algorithm(flat) != "MIXED_PRECISION":
        return flat
    entries = flat["quantized_layers"]
    return next((entries[each] for name in site.names for each in _entry_names(name) if each in entries), None)


def _entry_names(name: str) -> Iterator[str]:
    """The names that a layer's entry may have: its own or a parent's, such as all experts', under any usual prefix."""
    parts = _PREFIX.sub("", name).split(".")
    for stop in range(len(parts), 0, -1):
        yield from (prefix + ".".join(parts[:stop]) for prefix in _PREFIXES)


class ModelOpt(Format):
    name, method = "ModelOpt", "modelopt"
    marks = ("weight_scale", "weight_scale_2", "weight_scale_inv")
    unused = _CACHE_SCALES

    def implied_settings(self, settings: Settings, config: Settings) -> Settings:
        """Older releases wrote no `quant_method`."""
        producer = settings.get("producer")
        is_own = "quant_algo" in _flat(settings) or (isinstance(producer, dict) and producer.get("name") == "modelopt")
        return {"quant_method": self.method} if is_own and not settings.get("quant_method") else {}

    def handles(self, settings: Settings) -> bool:
        return str(settings.get("quant_method")).startswith(self.method)  # vLLM writes `modelopt_fp4` and others.

    def bits(self, settings: Settings) -> int:
        return 4 if any("FP4" in _algorithm(recipe) for recipe in _recipes(settings)) else 8

    def check(self, settings: Settings) -> None:
        recipes = _recipes(settings)
        for algorithm in {*map(_algorithm, recipes or [{}])} - _ALGORITHMS.keys():
            raise NotCoveredError(f"ModelOpt's {algorithm}" if algorithm else "ModelOpt without a quant_algo")
        for each in (settings, _flat(settings), *recipes):
            require_known(self.name, each, {*ANY_FORMAT, *KEYS, "quantization"}, _OFF)

    def is_excluded(self, site: Site) -> bool:
        return _recipe_for(site) is None

    def scheme_name(self, site: Site) -> Hashable:
        recipe = _recipe_for(site)
        return recipe and (recipe["quant_algo"], recipe.get("group_size"))

    def select(self, model: torch.nn.Module, sites: list[Site]) -> list[Site]:
        """Only a mixed config quantizes the head, and none quantizes a vision tower, as in vLLM."""
        is_mixed = bool(sites) and _algorithm(_flat(sites[0].settings)) == "MIXED_PRECISION"
        head = None if is_mixed else model.get_output_embeddings()
        included = (site for site in packable(sites, head) if not self.is_excluded(site))
        return [site for site in included if not _VISION_TOWERS.search(site.names[0])]

    def stored_shape(self, stored: Stored, settings: Settings) -> Shape | None:
        return unpacked_shape(stored)

    def describe(self, parts: Parts, site: Site) -> Coding:
        recipe = _recipe_for(site)
        assert recipe is not None
        return describe_layer(parts, (site.outputs, site.inputs), recipe)
