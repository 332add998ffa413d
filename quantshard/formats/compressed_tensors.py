"""compressed-tensors: int4, int8, FP8 and NVFP4 weights. Each of a config's groups has a scheme, and its targets."""

import functools
import itertools
import re
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from quantshard import errors
from quantshard.architectures import is_plain_linear
from quantshard.checkpoint import Stored, is_one_byte
from quantshard.formats.base import Format, NotCoveredError, Settings, Site
from quantshard.formats.coding import Coding, Order, grid_of, take_groups
from quantshard.formats.packing import FLOATS, Parts
from quantshard.formats.settings import ANY_FORMAT, require_known
from quantshard.patching import patcher

_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized")
_ACTIVATIONS = [f"{side}_{kind}" for side in ("input", "output") for kind in ("scale", "zero_point", "global_scale")]
_KEYS = {
    *ANY_FORMAT,
    *("config_groups", "format", "ignore", "kv_cache_scheme", "quantization_status", "global_compression_ratio"),
    *("sparsity_config", "transform_config", "version"),
}
_GROUP_KEYS = {"targets", "weights", "input_activations", "output_activations", "format"}
_WEIGHT_KEYS = {
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "sub_block_structure"),
    *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}
_WEIGHT_VALUES: dict[str, list[object]] = {
    "dynamic": [False],
    "actorder": [False, True, "group", "dynamic", "weight", "static"],
}

Scheme = dict[str, Any]


def _groups(settings: Settings) -> list[dict[str, Any]]:
    """The config's groups that quantize weights."""
    groups = (settings.get("config_groups") or {}).values()
    return [group for group in groups if isinstance(group, dict) and group.get("weights")]


def _schemes(settings: Settings) -> list[Scheme]:
    """Each group's settings for weights, with their defaults, its `targets` and its `format`."""
    defaults = {"num_bits": 8, "type": "int", "symmetric": True}
    return [
        {**defaults, **group["weights"], "targets": group["targets"], "format": group.get("format") or layout}
        for layout in [settings.get("format", "dense")]
        for group in _groups(settings)
    ]


def _strategy(scheme: Scheme) -> str:
    size = scheme.get("group_size")
    return scheme.get("strategy") or ("tensor" if size is None else "group" if size > 0 else "channel")


def _is_nvfp4(scheme: Scheme) -> bool:
    return (scheme["type"], scheme["num_bits"]) == ("float", 4)


@functools.cache
def _names_and_patterns(targets: tuple[str, ...]) -> tuple[frozenset[str], list[tuple[str, re.Pattern[str]]]]:
    """The targets as a set, and the regular expressions among them, compiled."""
    return frozenset(targets), [(each, re.compile(each[3:])) for each in sorted(targets) if each.startswith("re:")]


def _best_target(targets: Iterable[str], site: Site) -> str | None:
    """The target that matches the site: its exact name, or else a pattern, or else its class."""
    names, patterns = _names_and_patterns(tuple(targets))
    matches = (target for target, pattern in patterns if any(map(pattern.match, site.names)))
    return next(itertools.chain(filter(names.__contains__, site.names), matches, names & {"Linear"}), None)


def _target_of(site: Site) -> str | None:
    """The target that decides the site's scheme. None if the config ignores the site."""
    if _best_target(site.settings.get("ignore") or (), site):
        return None
    return _best_target([target for group in _groups(site.settings) for target in group["targets"]], site)


def _scheme_for(site: Site) -> Scheme | None:
    by_target = {target: scheme for scheme in _schemes(site.settings) for target in scheme["targets"]}
    return by_target.get(_target_of(site))


class CompressedTensors(Format):
    name = method = "compressed-tensors"
    marks = ("weight_packed", "weight_scale", "weight_global_scale", "weight_zero_point", "weight_shape")
    unused = tuple(f"{name}_{kind}" for name in "qkv" for kind in ("scale", "zero_point"))

    def bits(self, settings: Settings) -> int:
        return min(scheme["num_bits"] for scheme in _schemes(settings))

    def check(self, settings: Settings) -> None:
        require_known(self.name, settings, _KEYS)
        for group in _groups(settings):
            require_known(self.name, group, _GROUP_KEYS)
            require_known(self.name, group["weights"], _WEIGHT_KEYS, _WEIGHT_VALUES)
        transforms = ((settings.get("transform_config") or {}).get("config_groups") or {}).values()
        if any(use.get("location") in ("input", "output") for each in transforms for use in each.get("apply", ())):
            raise errors.UnsupportedSetupError(
                "This checkpoint's transform_config rotates activations, which neither transformers nor quantshard "
                "does, so the results would be wrong. Use a copy of the model without online transforms."
            )
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise NotCoveredError(f"compressed-tensors' {sparsity} sparsity")
        if not _schemes(settings):
            raise NotCoveredError("compressed-tensors without a scheme for weights")
        for scheme in _schemes(settings):
            kind, strategy = f"{scheme['type']}{scheme['num_bits']}", _strategy(scheme)
            if scheme["format"] not in (*_LAYOUTS, "mixed-precision"):
                raise NotCoveredError(f"compressed-tensors' {scheme['format']} layout")
            strategies = ["tensor_group"] if _is_nvfp4(scheme) else ["tensor", "channel", "group", "block"]
            if kind not in ("int4", "int8", "float8", "float4") or strategy not in strategies:
                raise NotCoveredError(f"compressed-tensors' {kind} by {strategy}")
            if scheme["type"] == "float" and not scheme["symmetric"]:
                raise NotCoveredError(f"compressed-tensors' asymmetric {kind}")
            if scheme.get("sub_block_structure"):
                raise NotCoveredError(f"compressed-tensors' {kind} in sub-blocks")
            if "uint8" in str(scheme.get("scale_dtype")):
                raise NotCoveredError(f"compressed-tensors' {kind} with e8m0 scales")

    def stock_fault_with_experts(self, settings: Settings) -> str | None:
        if any(map(_is_nvfp4, _schemes(settings))):
            return "drops their global scale"
        return None if all(scheme["symmetric"] for scheme in _schemes(settings)) else "drops their zero points"

    def around_stock(self) -> AbstractContextManager[None]:
        """Hide the process group. The library would broadcast the empty model, and fail on some ranks only."""
        library = sys.modules.get("compressed_tensors.compressors.model_compressors.model_compressor")
        asks = hasattr(library, "is_distributed")
        return patcher.wrapping(library, "is_distributed", lambda ask: False) if asks else nullcontext()

    def is_excluded(self, site: Site) -> bool:
        return _scheme_for(site) is None

    def scheme_name(self, site: Site) -> str | None:
        return _target_of(site)

    def select(self, model: torch.nn.Module, sites: list[Site]) -> list[Site]:
        return [
            site for site in sites if (site.experts or is_plain_linear(site.module)) and not self.is_excluded(site)
        ]

    def stored_shape(self, stored: Stored, settings: Settings) -> tuple[int, int] | None:
        if (codes := stored.get("weight_packed")) is None:
            return super().stored_shape(stored, settings)
        if "weight_shape" in stored:  # Words may be padded.
            return codes.shape[0], int(stored["weight_shape"][...][-1])
        bits = 4 if is_one_byte(codes) else self.bits(settings)
        return codes.shape[0], codes.shape[1] * codes.dtype.itemsize * 8 // bits

    def describe(self, parts: Parts, site: Site) -> Coding:
        scheme, shape = _scheme_for(site), (site.outputs, site.inputs)
        assert scheme is not None
        coding = _describe_nvfp4(parts, shape, scheme) if _is_nvfp4(scheme) else _describe_affine(parts, shape, scheme)
        if scheme["symmetric"]:
            parts.carry_zeros("weight_zero_point", "its config says that the weights are symmetric")
        stated = parts.read("weight_shape", for_each_expert=False)
        if stated is not None and (found := tuple(stated.view(-1).tolist()[-2:])) != shape:
            parts.refuse("weight_shape", f"is {found} in the checkpoint, but the model needs {shape}")
        parts.carry("weight_shape", *_ACTIVATIONS)
        return coding


def _describe_nvfp4(parts: Parts, shape: tuple[int, int], scheme: Scheme) -> Coding:
    block = 1, scheme["group_size"]
    codes = parts.take("weight_packed", [torch.uint8], (shape[0], 4 * Order.ACROSS.stored_shape(*shape, 4)[1]))
    scales = parts.take("weight_scale", [torch.float8_e4m3fn], grid_of(shape, block))
    divisor = parts.take("weight_global_scale", [torch.float32], (1,), ())
    return Coding(shape, 4, codes, Order.ACROSS, scales, block, torch.bfloat16, is_float=True, divisor=divisor)


def _describe_affine(parts: Parts, shape: tuple[int, int], scheme: Scheme) -> Coding:
    """The coding of int4, int8 or FP8 weights, with scales by tensor, channel, group or block."""
    strategy, is_float = _strategy(scheme), scheme["type"] == "float"
    blocks = {"tensor": shape, "channel": (1, shape[1]), "group": (1, scheme.get("group_size", 0))}
    rows, columns = blocks.get(strategy) or scheme["block_structure"]
    grid = grid_of(shape, (rows, columns))
    grids = [(1,), (), grid] if strategy == "tensor" else [grid]

    is_mixed = scheme["format"] == "mixed-precision"
    in_words = not is_float and (scheme["format"] == "pack-quantized" or (is_mixed and not parts.has("weight")))
    bits, order = (scheme["num_bits"], Order.ACROSS) if in_words else (8, Order.PLAIN)
    dtype = torch.int32 if in_words else torch.float8_e4m3fn if is_float else torch.int8
    codes = parts.take("weight_packed" if in_words else "weight", [dtype], order.stored_shape(*shape, bits))
    scales = parts.take("weight_scale", FLOATS, *grids)
    groups = None
    if strategy == "group" and (scheme.get("actorder") in ("group", "dynamic", True) or parts.has("weight_g_idx")):
        groups = take_groups(parts, "weight_g_idx", shape[1], columns)

    common = shape, bits, codes, order, scales, (rows, columns), scales.dtype
    coding = functools.partial(Coding, *common, is_float=is_float, groups=groups)
    offset = 2 ** (bits - 1) if in_words else 0
    if scheme["symmetric"]:
        return coding(offset=offset)
    if in_words and strategy in ("group", "channel") and not parts.has("weight_zero_point", torch.int8):
        zeros = parts.take("weight_zero_point", [torch.int32], Order.DOWN.stored_shape(*grid, bits))
        return coding(zeros=zeros, zeros_order=Order.DOWN)  # Both have the offset.
    return coding(offset=offset, zeros=parts.take("weight_zero_point", [torch.int8], *grids))
