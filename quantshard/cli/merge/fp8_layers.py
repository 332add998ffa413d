"""`--format fp8`: chooses the matrices to quantize, and describes the result in compressed-tensors' terms.

It is that library's `FP8_DYNAMIC`: a scale for each output, which fits any shape and any tensor parallelism.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from quantshard.architectures import fused_experts, is_kept_in_float32, is_plain_linear
from quantshard.cli.merge import layer_names
from quantshard.cli.merge.outputs import Weight
from quantshard.errors import CommandError
from quantshard.mapping.key_map import KeyMap

_STAYS_UNQUANTIZED = re.compile(
    r"vision|visual|audio|projector|indexer|router"
    r"|(gate|\.wg|in_proj_(a|b|ba)|\.x_proj|dt_proj|weights_proj)\.weight$"
)
"""Towers, routers, and the narrow layers that steer a state or a sparse attention. Publishers leave these too."""
_FUSED_IN_FP8 = re.compile(r"\.moe\.(gate|up|down)_proj\.weight$")


def _kind(key: str) -> str:
    return re.sub(r"\.\d+\.", ".N.", key)


def select(key_map: KeyMap, weights: Mapping[str, Weight]) -> tuple[dict[str, Weight], dict[str, Weight]]:
    """The weights to quantize, as (out, in) and by the keys that servers read, and all others."""
    stacks = {f"{path}.{name}": module for path, module, name in fused_experts(key_map.model)}
    chosen, rest = dict[str, Weight](), dict[str, Weight]()
    for key, weight in weights.items():
        dimensions = len(weight.tensor.shape)
        if dimensions == 3 and (module := stacks.get(key_map.target(key).key)) is not None:
            chosen |= _experts(key_map, key, weight, module)
        else:
            (chosen if dimensions == 2 and _is_chosen(key_map, key) else rest)[key] = weight
    kinds = set(map(_kind, chosen))  # transformers skips a layer for multi-token prediction, but servers load it.
    for key in [key for key in rest if _kind(key) in kinds and key_map.target(key).key not in key_map.empty]:
        chosen[key] = rest.pop(key)
    if not chosen:
        raise CommandError(f"{type(key_map.model).__name__} has no linear layers to write in FP8. Use --format 16bit.")
    return chosen, rest


def _is_chosen(key_map: KeyMap, key: str) -> bool:
    """Whether it is one expert's matrix, or the weight of a plain linear layer inside a numbered block."""
    if layer_names.is_stacked(key_map, key):
        return True
    own = key_map.target(key).key
    is_linear = key.endswith(".weight") and is_plain_linear(key_map.modules.get(own.rpartition(".")[0]))
    is_kept = _STAYS_UNQUANTIZED.search(own) or is_kept_in_float32(key_map.model, own, in_float16=True)
    return is_linear and _kind(own) != own and not is_kept


def _experts(key_map: KeyMap, key: str, weight: Weight, module: nn.Module) -> dict[str, Weight]:
    """A fused stack, as servers read it in FP8: by expert, or for Step's models under its own key."""
    if _FUSED_IN_FP8.search(key):
        return {key: weight}
    if apart := layer_names.experts_apart(key_map, key, weight, module):
        return apart
    raise CommandError(
        f"vLLM and SGLang do not load the experts of {type(key_map.model).__name__} in compressed-tensors' FP8. Use "
        "--format same or --format 16bit."
    )


def transformers_opens(key_map: KeyMap, chosen: Collection[str]) -> bool:
    """Whether transformers decodes these experts. It does if it has a converter that stacks them, and in Llama 4."""
    first_ones = (key for key in chosen if ".experts.0." in key and layer_names.is_stacked(key_map, key))
    is_read = all(key_map.target(key).converter for key in first_ones) or "llama4" in key_map.model.config.model_type
    return is_read and not any(map(_FUSED_IN_FP8.search, chosen))


def quantization_config(layers: Iterable[str], rest: Mapping[str, Weight]) -> dict[str, Any]:
    """`ignore` has the unquantized `layers`, which transformers matches, and the keys of the `rest`, for servers."""
    ignored = set(layers)
    for key, weight in rest.items():
        if len(weight.tensor.shape) == 2 and key.endswith(".weight"):
            ignored.add(key.removesuffix(".weight"))
        elif len(weight.tensor.shape) == 3 and (path := key.rpartition(".")[0]).endswith("experts"):
            ignored.add(rf"re:{re.escape(path)}\..*")
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": sorted(ignored),
    }
