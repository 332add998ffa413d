"""AutoRound's integer weights, which it packs as GPTQ or AWQ does. `extra_config` has single layers' settings."""

import re
from collections.abc import Hashable

import torch

from quantshard.checkpoint import Stored
from quantshard.formats.awq import Awq
from quantshard.formats.base import Format, NotCoveredError, Settings, Site
from quantshard.formats.coding import Coding
from quantshard.formats.gptq import Gptq
from quantshard.formats.packing import Parts
from quantshard.formats.settings import ANY_FORMAT, GPTQ_AND_AWQ, unknown_setting

_KEYS = {*ANY_FORMAT, *GPTQ_AND_AWQ, "packing_format", "extra_config"} - {"dynamic"}
_GPTQ, _AWQ = Gptq(), Awq()
_PACKINGS: dict[str, tuple[Format, str]] = {
    **dict.fromkeys(["auto_round:auto_gptq", "auto_round:gptq", "auto"], (_GPTQ, "gptq")),
    **dict.fromkeys(["auto_round", "auto_round:gptqmodel"], (_GPTQ, "gptq_v2")),
    **dict.fromkeys(["auto_round:auto_awq", "auto_round:awq"], (_AWQ, "gemm")),
}
"""The format and layout for each `packing_format`."""


def _packing_name(settings: Settings) -> str:
    """Before there was a `packing_format`, the first two parts of `backend` said the same."""
    backend = ":".join((settings.get("backend") or "").split(":")[:2])
    return settings.get("packing_format") or (backend if backend.startswith("auto_round") else "auto")


def _translated(settings: Settings, overrides: Settings) -> tuple[Format, Settings]:
    """The format in which a layer with these `overrides` is packed, and that format's settings for it."""
    (quant_format, layout), own = _PACKINGS[_packing_name(settings)], {**settings, **overrides}
    return quant_format, {"bits": own.get("bits", 4), "group_size": own.get("group_size", 128), "format": layout}


def _overrides(site: Site) -> Settings:
    """The entry of `extra_config` with the site's name, or else the first that matches it as a regex."""
    entries = site.settings.get("extra_config") or {}
    patterns = (key for key in entries if "*" in key or "\\" in key or "$" in key)
    matches = (key for key in patterns if any(re.search(key, name) for name in site.names))
    return entries.get(next(filter(entries.__contains__, site.names), None) or next(matches, None), {})


def _is_quantized(overrides: Settings) -> bool:
    return bool(overrides.get("bits", 4) < 16)


class AutoRound(Format):
    name, method = "AutoRound", "auto-round"
    marks = Gptq.marks

    def handles(self, settings: Settings) -> bool:
        return settings.get("quant_method") in (self.method, "intel/auto-round")

    def bits(self, settings: Settings) -> int:
        return settings.get("bits", 4)

    def check(self, settings: Settings) -> None:
        if _packing_name(settings) not in _PACKINGS:
            raise NotCoveredError(f"AutoRound packed as {_packing_name(settings)}")
        entries: list[Settings] = [{}, *(settings.get("extra_config") or {}).values()]
        for overrides in filter(_is_quantized, entries):
            if unknown := unknown_setting(overrides or settings, _KEYS, {"data_type": ["int"]}):
                raise NotCoveredError(f"AutoRound with {unknown}")  # transformers uses AutoRound's own package.
            quant_format, own = _translated(settings, overrides)
            quant_format.check(own)

    def is_excluded(self, site: Site) -> bool:
        return super().is_excluded(site) or not _is_quantized(_overrides(site))

    def scheme_name(self, site: Site) -> Hashable:
        return self.is_excluded(site), *_translated(site.settings, _overrides(site))[1].values()

    def select(self, model: torch.nn.Module, sites: list[Site]) -> list[Site]:
        """The layers in the blocks that the config names, and any other with an entry of its own, such as the head."""
        usual = set(map(id, _GPTQ.select(model, sites)))
        return [site for site in sites if (id(site) in usual or _overrides(site)) and not self.is_excluded(site)]

    def stored_shape(self, stored: Stored, settings: Settings) -> tuple[int, int] | None:
        quant_format, own = _translated(settings, {})
        return quant_format.stored_shape(stored, own)

    def describe(self, parts: Parts, site: Site) -> Coding:
        quant_format, own = _translated(site.settings, _overrides(site))
        return quant_format.describe(parts, site._replace(settings=own))
