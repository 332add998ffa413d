"""Says which of a model's weights a checkpoint has quantized, going by its config alone."""

import re
from typing import Any

from torch import nn

from quantshard import core, releases
from quantshard.errors import CommandError


def _has_v5() -> bool:
    return releases.satisfied("transformers>=5", releases.installed_versions())


def of_format(model: Any, weights: Any, settings: dict[str, Any], has_experts: bool) -> dict[Any, tuple[float, float]]:
    """The bytes of each packed weight, and none for scales: those are among them."""
    if not _has_v5():
        raise CommandError(f"sharding {weights.name} needs transformers 5")
    sites = weights.expected(model, core.linear_sites(model, settings))
    found = {model.get_submodule(site.names[0]).weight: site for site in sites}
    for path, module, name in core.fused_experts(model) if has_experts else ():
        count, *shape = (stack := module.get_parameter(name)).shape
        outputs, inputs = reversed(shape) if core.has_inputs_first(module) else shape
        site = core.Site(core.stack_names(path, name), outputs, inputs, settings, count)
        found |= {stack: site} if weights.packs_stack(model, site) else {}
    packed = {weight: site for weight, site in found.items() if not _is_left_out_by_gptqmodel(site)}
    return {weight: (weights.packing(site, None).nbytes, 0) for weight, site in packed.items()}


def _is_left_out_by_gptqmodel(site: core.Site) -> bool:
    """Its `dynamic` has regular expressions. The first that matches decides, and one after `-:` excludes a layer."""
    for pattern in site.settings.get("dynamic") or ():
        if any(re.match(pattern.removeprefix("-:").removeprefix("+:"), name) for name in site.names):
            return bool(pattern.startswith("-:"))
    return False


def of_bitsandbytes(model: Any, settings: dict[str, Any]) -> set[Any]:
    """transformers quantizes the linear layers, except those in `llm_int8_skip_modules` or, without that, the head."""
    skipped = settings.get("llm_int8_skip_modules")
    if not (skipped is None or (isinstance(skipped, list) and all(isinstance(name, str) for name in skipped))):
        raise CommandError(f"the config has {skipped!r:.80} for llm_int8_skip_modules, which must be a list of names")
    kept = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}  # A head may be tied.
    if skipped is None:
        kept |= {*list(model.parameters())[-1:], getattr(model.get_output_embeddings(), "weight", None)}
    names = [*(skipped or ()), *(model._keep_in_fp32_modules or ())]
    is_converted = _rule_of_v5 if _has_v5() else _rule_of_v4
    linear = ((path, each) for path, each in model.named_modules() if type(each).__name__ in ("Linear", "Conv1D"))
    return {module.weight for path, module in linear if is_converted(path, names)} - kept


def _rule_of_v5(path: str, skipped: list[str]) -> bool:
    from transformers.quantizers.quantizers_utils import should_convert_module

    return bool(should_convert_module(path, skipped))


def _rule_of_v4(path: str, skipped: list[str]) -> bool:
    """transformers 4 has it inside the function that replaces the layers, which needs bitsandbytes."""
    return not any(name in (path, path.rpartition(".")[2]) or f"{name}." in path for name in skipped)
