"""GPTQ: 4-bit or 8-bit codes and zero points stored as (in, out), a scale for each group of inputs, and `g_idx`."""

import re

import torch

from quantshard.checkpoint import Stored
from quantshard.formats.base import Format, NotCoveredError, Settings, Site
from quantshard.formats.coding import Coding, Order, grid_of, take_groups
from quantshard.formats.packing import FLOATS, Parts
from quantshard.formats.settings import ANY_FORMAT, GPTQ_AND_AWQ, require_known

_KEYS = {*ANY_FORMAT, *GPTQ_AND_AWQ, "is_marlin_format"}
_LAYOUT_KEYS = {"bits", "group_size", "pack_dtype", "format", "checkpoint_format"}
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def _layout(settings: Settings) -> str:
    if settings.get("is_marlin_format"):
        return "marlin"
    return (settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def _is_left_out(site: Site) -> bool:
    """GPTQModel's `dynamic` has regular expressions. The first that matches decides, and one after `-:` excludes."""
    patterns = site.settings.get("dynamic") or ()
    matching = (each for each in patterns for name in site.names if re.match(re.sub("^[-+]:", "", each), name))
    return next(matching, "").startswith("-:")


def _is_in_quantized_blocks(site: Site) -> bool:
    """optimum quantizes only the layers under `block_name_to_quantize`, and so not a vision tower."""
    return any(name.startswith(site.settings.get("block_name_to_quantize") or "") for name in site.names)


class Gptq(Format):
    name, method = "GPTQ", "gptq"
    marks = ("qweight", "qzeros", "scales", "g_idx")

    def bits(self, settings: Settings) -> int:
        return settings.get("bits", 0)

    def check(self, settings: Settings) -> None:
        overrides = [each for each in (settings.get("dynamic") or {}).values() if each]
        for each in (settings, *overrides):
            require_known(self.name, each, _KEYS, {"data_type": ["int"]})
        if self.bits(settings) not in _ONE_IN_EACH_FIELD:
            raise NotCoveredError(f"{self.bits(settings)}-bit GPTQ")
        if _layout(settings) not in ("gptq", "gptq_v2"):
            raise NotCoveredError(f"GPTQ's {_layout(settings)} layout")
        if not str(words := settings.get("pack_dtype") or "int32").endswith("int32"):
            raise NotCoveredError(f"GPTQ packed in {words}")
        if any(_LAYOUT_KEYS & each.keys() for each in overrides):
            raise NotCoveredError("GPTQ with `dynamic` bits, group sizes or layouts")

    def select(self, model: torch.nn.Module, sites: list[Site]) -> list[Site]:
        # If no layer matches, transformers has renamed the blocks since the config was written.
        sites = list(filter(_is_in_quantized_blocks, sites)) or sites
        for site in sites:  # GPTQ's tools quantize these too, as in GPT-2.
            if type(site.module).__name__ == "Conv1D" and not (self.is_excluded(site) or _is_left_out(site)):
                raise NotCoveredError(f"{self.name} outside plain linear layers, as in {site.names[0]},")
        return [site for site in super().select(model, sites) if not _is_left_out(site)]

    def stock_fault_with_experts(self, settings: Settings) -> str:
        return "leaves them at random values"

    def stored_shape(self, stored: Stored, settings: Settings) -> tuple[int, int] | None:
        codes = stored.get("qweight")
        return None if codes is None else (codes.shape[1], codes.shape[0] * 32 // self.bits(settings))

    def describe(self, parts: Parts, site: Site) -> Coding:
        bits, size = self.bits(site.settings), site.settings.get("group_size", 128)
        shape, block = (site.inputs, site.outputs), (size if size > 0 else site.inputs, 1)
        grid = grid_of(shape, block)
        codes = parts.take("qweight", [torch.int32], Order.DOWN.stored_shape(*shape, bits))
        scales = parts.take("scales", FLOATS, grid)
        zeros = parts.take("qzeros", [torch.int32], Order.ACROSS.stored_shape(*grid, bits))
        has_groups = site.settings.get("desc_act") or not parts.lacks("g_idx")
        return Coding(
            shape,
            bits,
            codes,
            Order.DOWN,
            scales,
            block,
            rounding=scales.dtype,
            transposed=True,
            zeros=zeros,
            zeros_order=Order.ACROSS,
            # Version 1 subtracts 1 from each zero point, by whole words, so a 0 has borrowed from its neighbour.
            zeros_correction=_ONE_IN_EACH_FIELD[bits] if _layout(site.settings) == "gptq" else 0,
            groups=take_groups(parts, "g_idx", site.inputs, block[0]) if has_groups else None,
        )
