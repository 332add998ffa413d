"""What bitsandbytes' 4-bit and 8-bit formats share: transformers builds their layers, and chooses them alike."""

import importlib
from typing import Any

from torch import nn

from quantshard.formats.base import Format, Settings, Site
from quantshard.patching.requirements import is_installed


def library() -> Any:
    """The `bitsandbytes` package. It is optional, and importing it starts CUDA, so that waits until it is needed."""
    return importlib.import_module("bitsandbytes")


def is_8bit(settings: Settings) -> bool:
    return bool(settings.get("load_in_8bit") or settings.get("_load_in_8bit"))


class Bitsandbytes(Format):
    method = "bitsandbytes"
    has_own_layers = quantizes_on_load = True

    def select(self, model: nn.Module, sites: list[Site]) -> list[Site]:
        """All linear layers but those in `llm_int8_skip_modules` or, without that setting, the head."""
        skipped = sites[0].settings.get("llm_int8_skip_modules") if sites else None
        if not (skipped is None or (isinstance(skipped, list) and all(isinstance(name, str) for name in skipped))):
            raise ValueError(f"llm_int8_skip_modules is {skipped!r:.80}, but must be a list of names")
        kept = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}  # A head may be tied.
        if skipped is None:
            kept |= {*list(model.parameters())[-1:], getattr(model.get_output_embeddings(), "weight", None)}
        names = [*(skipped or ()), *(model._keep_in_fp32_modules or ())]
        is_converted = _rule_of_v5 if is_installed("transformers>=5") else _rule_of_v4

        def is_selected(site: Site) -> bool:
            if site.experts:
                return is_converted(site.names[0].rpartition(".")[0], skipped or [])
            is_linear = type(site.module).__name__ in ("Linear", "Conv1D")
            return is_linear and site.module.weight not in kept and is_converted(site.names[-1], names)

        return list(filter(is_selected, sites))


def _rule_of_v5(path: str, skipped: list[str]) -> bool:
    from transformers.quantizers.quantizers_utils import should_convert_module

    return bool(should_convert_module(path, skipped))


def _rule_of_v4(path: str, skipped: list[str]) -> bool:
    """transformers 4 has this rule inside the function that replaces the layers, which needs bitsandbytes."""
    return not any(name in (path, path.rpartition(".")[2]) or f"{name}." in path for name in skipped)
