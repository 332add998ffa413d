"""compressed-tensors: int4, int8, FP8, NVFP4 and MX weights. Each layer has the scheme of its group in the config."""

import functools
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch

from quantshard import errors
from quantshard.checkpoint import Stored, is_one_byte
from quantshard.formats import compressed_tensors_config as config, small_floats
from quantshard.formats.base import Format, NotCoveredError, Settings, Site, packable
from quantshard.formats.coding import Coding, grid_of, take_groups
from quantshard.formats.compressed_tensors_config import Scheme
from quantshard.formats.orders import Order
from quantshard.formats.packing import FLOATS, Parts
from quantshard.formats.settings import ANY_FORMAT, require_known
from quantshard.patching import patcher

_LAYOUTS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp6-pack-quantized", "mxfp8-quantized"),
)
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
    "actorder": [False, True, "group", "dynamic", "weight", "static", "GROUP", "DYNAMIC", "WEIGHT", "STATIC"],
}

_FLOAT_KINDS = {("float4", "tensor_group"), ("float4", "mx"), ("float6", "mx"), ("float8", "mx")}


def _strategy(scheme: Scheme) -> str:
    """The scheme's own, or "mx" for groups of 32 with a power of two each."""
    has_exponents = "uint8" in str(scheme.get("scale_dtype")) or scheme["format"].startswith("mx")
    is_mx = scheme["type"] == "float" and scheme.get("group_size") == 32 and (has_exponents or scheme["num_bits"] < 8)
    return "mx" if is_mx else scheme["strategy"]


class CompressedTensors(Format):
    name = method = "compressed-tensors"
    marks = ("weight_packed", "weight_scale", "weight_global_scale", "weight_zero_point", "weight_shape")
    unused = tuple(f"{name}_{kind}" for name in "qkv" for kind in ("scale", "zero_point"))

    def handles(self, settings: Settings) -> bool:
        return settings.get("quant_method") in (self.method, "compressed_tensors")

    def bits(self, settings: Settings) -> int:
        return min(scheme["num_bits"] for scheme in config.schemes(settings))

    def check(self, settings: Settings) -> None:
        require_known(self.name, settings, _KEYS)
        for group in config.groups(settings):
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
        if not config.schemes(settings):
            raise NotCoveredError("compressed-tensors without a scheme for weights")
        for scheme in config.schemes(settings):
            kind, strategy = f"{scheme['type']}{scheme['num_bits']}", _strategy(scheme)
            if scheme["format"] not in _LAYOUTS:
                raise NotCoveredError(f"compressed-tensors' {scheme['format']} layout")
            is_affine = kind in ("int4", "int8", "float8") and strategy in ("tensor", "channel", "group", "block")
            if not (is_affine or (kind, strategy) in _FLOAT_KINDS):
                raise NotCoveredError(f"compressed-tensors' {kind} by {strategy}")
            if scheme["type"] == "float" and not scheme["symmetric"]:
                raise NotCoveredError(f"compressed-tensors' asymmetric {kind}")
            if scheme.get("sub_block_structure"):
                raise NotCoveredError(f"compressed-tensors' {kind} in sub-blocks")
            if is_affine and "uint8" in str(scheme.get("scale_dtype")):
                raise NotCoveredError(f"compressed-tensors' {kind} with e8m0 scales")

    def stock_fault_with_experts(self, settings: Settings) -> str | None:
        if "tensor_group" in map(_strategy, config.schemes(settings)):
            return "drops their global scale"
        return None if all(scheme["symmetric"] for scheme in config.schemes(settings)) else "drops their zero points"

    def around_stock(self) -> AbstractContextManager[None]:
        """Hide the process group. The library would broadcast the empty model, and fail on some ranks only."""
        library = sys.modules.get("compressed_tensors.compressors.model_compressors.model_compressor")
        asks = hasattr(library, "is_distributed")
        return patcher.wrapping(library, "is_distributed", lambda ask: False) if asks else nullcontext()

    def is_excluded(self, site: Site) -> bool:
        return config.scheme_for(site) is None

    def scheme_name(self, site: Site) -> str | None:
        return config.target_of(site)

    def select(self, model: torch.nn.Module, sites: list[Site]) -> list[Site]:
        return [site for site in packable(sites) if not self.is_excluded(site)]

    def stored_shape(self, stored: Stored, settings: Settings) -> tuple[int, int] | None:
        if (codes := stored.get("weight_packed")) is None:
            return super().stored_shape(stored, settings)
        if "weight_shape" in stored:  # Words may be padded.
            return codes.shape[0], int(stored["weight_shape"][...][-1])
        if is_one_byte(codes) and (scales := stored.get("weight_scale")) is not None and scales.dtype == torch.uint8:
            return codes.shape[0], scales.shape[-1] * small_floats.MX_BLOCK[1]
        bits = 4 if is_one_byte(codes) else self.bits(settings)
        return codes.shape[0], codes.shape[1] * codes.dtype.itemsize * 8 // bits

    def describe(self, parts: Parts, site: Site) -> Coding:
        scheme, shape = config.scheme_for(site), (site.outputs, site.inputs)
        assert scheme is not None
        coding = _describe(parts, shape, scheme)
        if scheme["symmetric"]:
            parts.carry_zeros("weight_zero_point", "its config says that the weights are symmetric")
        stated = parts.read("weight_shape", for_each_expert=False)
        if stated is not None and (found := tuple(stated.view(-1).tolist()[-2:])) != shape:
            parts.refuse("weight_shape", f"is {found} in the checkpoint, but the model needs {shape}")
        parts.carry("weight_shape", *_ACTIVATIONS)
        return coding


def _describe(parts: Parts, shape: tuple[int, int], scheme: Scheme) -> Coding:
    bits = scheme["num_bits"]
    if _strategy(scheme) == "mx":
        return small_floats.mx(parts, shape, bits, "weight" if bits == 8 else "weight_packed", "weight_scale")
    if _strategy(scheme) == "tensor_group":
        coding = small_floats.nvfp4(parts, shape, scheme["group_size"], "weight_packed", "weight_global_scale")
        return replace(coding, divides=True, rounding=torch.bfloat16)
    return _describe_affine(parts, shape, scheme)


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
    if strategy == "group" and (scheme["actorder"] in ("group", "dynamic", "true") or parts.has("weight_g_idx")):
        groups = take_groups(parts, "weight_g_idx", shape[1], columns)

    common = shape, bits, codes, order, scales, (rows, columns), scales.dtype
    coding = functools.partial(Coding, *common, is_float=is_float, groups=groups, used_bits=scheme["num_bits"])
    offset = 2 ** (bits - 1) if in_words else 0
    if scheme["symmetric"]:
        return coding(offset=offset)
    if in_words and strategy in ("group", "channel") and not parts.has("weight_zero_point", torch.int8):
        zeros = parts.take("weight_zero_point", [torch.int32], Order.DOWN.stored_shape(*grid, bits))
        return coding(zeros=zeros, zeros_order=Order.DOWN)  # Both have the offset.
    return coding(offset=offset, zeros=parts.take("weight_zero_point", [torch.int8], *grids))
