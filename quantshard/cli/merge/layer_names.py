"""Names layers as a quantized checkpoint and its config do."""

import functools
from collections.abc import Iterable

from torch import nn

from quantshard.architectures import is_transposed
from quantshard.cli.merge import lazy
from quantshard.cli.merge.outputs import Weight
from quantshard.mapping.key_map import PER_EXPERT, KeyMap


def linear_layers(key_map: KeyMap) -> list[str]:
    """The paths of the layers that a quantizer takes unless its config lists them."""
    modules = key_map.modules.items()
    return [path for path, each in modules if isinstance(each, nn.Linear) or type(each).__name__ == "Conv1D"]


def unquantized(key_map: KeyMap, quantized_keys: Iterable[str]) -> list[str]:
    """The model's linear layers that none of these keys of a checkpoint belong to."""
    keys = (key for key in quantized_keys if not is_stacked(key_map, key))
    quantized = {key_map.target(key).key.rpartition(".")[0] for key in keys}
    return [path for path in linear_layers(key_map) if path not in quantized]


def is_stacked(key_map: KeyMap, key: str) -> bool:
    """Whether it is one expert's matrix, which the model keeps in a stack."""
    place = (match := PER_EXPERT.fullmatch(key)) and key_map.expert_place(match[1], match[3])
    return bool(place and place.key in key_map.empty)


def experts_apart(key_map: KeyMap, key: str, weight: Weight, module: nn.Module) -> dict[str, Weight]:
    """A fused stack of `module` as (out, in) matrices, by keys such as `experts.0.gate_proj.weight`.

    It is empty if loaders do not know this stack under such keys.
    """
    path, _, name = key.rpartition(".")
    projections = [f"{each}_proj" for each in name.split("_")[:-1]]
    keys = [f"{path}.{expert}.{each}.weight" for expert in range(weight.tensor.shape[0]) for each in projections]
    if not (keys and is_stacked(key_map, keys[0])) or hasattr(module, f"{name}_bias"):
        return {}
    transposed = is_transposed(module) != key_map.transposes(key, weight.tensor.shape)
    split = functools.cache(lambda stack: lazy.split_experts(lazy.transpose_if(transposed, stack), len(projections)))
    return {
        own: weight.map(lambda stack, at=at: split(stack)[at])._replace(seed=own)  # type: ignore[misc]
        for at, own in enumerate(keys)
    }
