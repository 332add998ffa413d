"""Recognises the kinds of module that transformers' models are made of. It goes by class names, so imports none."""

import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

from torch import nn

_BUILTIN_TYPES = {
    ("kimi_k2", "DeepseekV3ForCausalLM"): "deepseek_v3",
    ("deepseek_ref", "DeepseekV4ForCausalLM"): "deepseek_v4",
}
_OUTER_FIELD = re.compile(r"model_type|architectures|auto_map|\w+_config")


def builtin_fields(fields: Mapping[str, Any], known_types: Container[str]) -> dict[str, Any]:
    """The fields to replace in a config.json so that transformers, which has the `known_types`, builds its model.

    That is the `model_type` of an architecture that goes by another, or the `text_config` of a flat Step-3.7.
    """
    own_type, names = str(fields.get("model_type")), fields.get("architectures")
    if own_type == "step3p7" and "hidden_size" in fields and not fields.get("text_config"):
        return {"text_config": {key: each for key, each in fields.items() if not _OUTER_FIELD.fullmatch(key)}}
    builtin = _BUILTIN_TYPES.get((own_type, str(names[0]))) if names and isinstance(names, list) else None
    return {"model_type": builtin} if builtin and builtin in known_types and own_type not in known_types else {}


def is_plain_linear(module: Any) -> bool:
    """Whether it computes `x @ weight.T + bias`. Some subclasses of `nn.Linear`, such as routers, do not."""
    is_linear = isinstance(module, nn.Linear)
    return is_linear and (type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear")


def is_grouped_linear(module: Any) -> bool:
    """Whether it is DeepSeek-V4's `nn.Linear` in which each of `n_groups` inputs has its own rows of the weight."""
    return isinstance(module, nn.Linear) and type(module).__name__.endswith("GroupedLinear")


def is_packable_linear(module: Any) -> bool:
    """Whether a packed layer can take its place."""
    return is_plain_linear(module) or is_grouped_linear(module)


def is_experts(module: object) -> bool:
    return "Experts" in type(module).__name__


def fused_experts(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """(path, module, name) of each unquantized stack: a 3-D parameter with one matrix for each expert."""
    for path, module in model.named_modules():
        names = [name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3]
        yield from ((path, module, name) for name in names if is_experts(module))


def is_transposed(module: object) -> bool:
    """Whether the module keeps its matrices as (in, out), where `nn.Linear` has (out, in)."""
    return bool(getattr(module, "is_transposed", type(module).__name__ in ("Llama4TextExperts", "Conv1D")))


def is_kept_in_float32(model: Any, key: str, in_float16: bool) -> bool:
    """Whether transformers loads this parameter in float32, though the model is in bfloat16, or `in_float16`."""
    patterns = [
        *(getattr(model, "_keep_in_fp32_modules_strict", None) or ()),
        *(model._keep_in_fp32_modules or () if in_float16 else ()),
    ]
    return any(re.search(pattern.replace("*", ".*"), key) for pattern in patterns)
