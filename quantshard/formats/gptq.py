"""GPTQ: 4-bit or 8-bit codes and zero points stored as (in, out), a scale for each group of inputs, and `g_idx`."""

import re
from collections.abc import Hashable

import torch

from quantshard.checkpoint import Stored
from quantshard.formats.base import Format, NotCoveredError, Settings, Site
from quantshard.formats.coding import Coding, grid_of, take_groups
from quantshard.formats.orders import Order
from quantshard.formats.packing import FLOATS, Parts
from quantshard.formats.settings import ANY_FORMAT, GPTQ_AND_AWQ, bits_and_group_size, require_known

_KEYS = {*ANY_FORMAT, *GPTQ_AND_AWQ, "is_marlin_format"}
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def _layout(settings: Settings) -> str:
    if settings.get("is_marlin_format"):
        return "marlin"
    version = settings.get("version")  # GPTQModel's other name for the layout. Some tools put their release there.
    named = version if str(version).lower().startswith(("gptq", "marlin", "bitblas")) else None
    return (settings.get("checkpoint_format") or settings.get("format") or named or "gptq").lower()


def _dynamic_pattern(site: Site) -> str:
    """The first of the regular expressions in GPTQModel's `dynamic` that matches. One after `-:` excludes."""
    patterns = site.settings.get("dynamic") or ()
    return next((each for each in patterns for name in site.names if re.match(re.sub("^[-+]:", "", each), name)), "")


def _is_left_out(site: Site) -> bool:
    return _dynamic_pattern(site).startswith("-:")


def _is_in_quantized_blocks(site: Site) -> bool:
    """optimum and AutoRound quantize only the layers in the blocks that they name, and so not a vision tower."""
    named = site.settings.get("block_name_to_quantize") or site.settings.get("to_quant_block_names") or ""
    blocks = tuple(named.split(",") if isinstance(named, str) else (each for each in named if isinstance(each, str)))
    return any(name.startswith(blocks) for name in site.names)


class Gptq(Format):
    name, method = "GPTQ", "gptq"
    marks = ("qweight", "qzeros", "scales", "g_idx")

    def bits(self, settings: Settings) -> int:
        return bits_and_group_size(settings)[0]

    def check(self, settings: Settings) -> None:
        entries: list[Settings] = [{}, *filter(None, (settings.get("dynamic") or {}).values())]
        for overrides in entries:
            require_known(self.name, own := {**settings, **overrides}, _KEYS, {"data_type": ["int"]})
            if self.bits(own) not in _ONE_IN_EACH_FIELD:
                raise NotCoveredError(f"{self.bits(own)}-bit GPTQ")
            if _layout(own) not in ("gptq", "gptq_v2"):
                raise NotCoveredError(f"GPTQ's {_layout(own)} layout")
            if not str(words := own.get("pack_dtype") or "int32").endswith("int32"):
                raise NotCoveredError(f"GPTQ packed in {words}")
            if overrides.keys() & {"format", "checkpoint_format", "version"}:
                raise NotCoveredError("GPTQ with `dynamic` layouts")

    def scheme_name(self, site: Site) -> Hashable:
        return self.is_excluded(site), _dynamic_pattern(site)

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
        if (codes := stored.get("qweight")) is None:
            return None
        outputs, widths = codes.shape[1], (self.bits(settings), *_ONE_IN_EACH_FIELD)
        # A layer may have a width of its own, which shows in how many words its zero points fill.
        words = stored["qzeros"].shape[-1] if "qzeros" in stored else None
        bits = next((each for each in widths if Order.ACROSS.stored_shape(1, outputs, each)[1] == words), widths[0])
        return outputs, codes.shape[0] * 32 // bits

    def describe(self, parts: Parts, site: Site) -> Coding:
        settings = {**site.settings, **((site.settings.get("dynamic") or {}).get(_dynamic_pattern(site)) or {})}
        bits, size = bits_and_group_size(settings)
        shape, block = (site.inputs, site.outputs), (size if size > 0 else site.inputs, 1)
        grid = grid_of(shape, block)
        codes = parts.take("qweight", [torch.int32], Order.DOWN.stored_shape(*shape, bits))
        scales = parts.take("scales", FLOATS, grid)
        zeros = parts.take("qzeros", [torch.int32], Order.ACROSS.stored_shape(*grid, bits))
        has_groups = settings.get("desc_act") or not parts.lacks("g_idx")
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
            zeros_correction=_ONE_IN_EACH_FIELD[bits] if _layout(settings) == "gptq" else 0,
            groups=take_groups(parts, "g_idx", site.inputs, block[0]) if has_groups else None,
        )
