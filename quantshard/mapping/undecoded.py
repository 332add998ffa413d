"""Finds quantized tensors in a checkpoint that a load would not decode, from their names and dtypes.

transformers casts whatever it finds under a parameter's name, and only logs the keys that it has no place for. So
FP8 codes without their scales become the weights, and a layer that is stored as `qweight` keeps its random values.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from quantshard.checkpoint import Stored, bytes_of, is_one_byte
from quantshard.errors import UnsupportedSetupError
from quantshard.mapping.key_map import KeyMap, Target

NOT_FOR_DECODING = re.compile(r"(input|output|activation|act|kv|[qkv])_\w+|weight_shape|weight_format")
"""The names of tensors that a layer's weight does not depend on, such as the scales of its activations."""
_DROPPED_FOR_EXPERTS = ("weight_global_scale", "weight_zero_point")
"""transformers collects these as it stacks compressed-tensors' experts, but decodes without them."""
_WAY_OUT = (
    "This load has no decoder for the way in which it is stored. Use the 16-bit model, or a checkpoint in a format "
    "that quantshard covers, under ZeRO-3 or FSDP."
)


def refuse_undecoded(key_map: KeyMap, tensors: Stored, has_decoder: bool) -> None:
    """Raise if loading `tensors` would cast or drop quantized ones. With `has_decoder`, a quantizer expects them."""
    layers = list(_quantized_layers(tensors))
    own, target_of = key_map.model.state_dict(keep_vars=True) if layers else {}, key_map.target
    for layer in layers:
        for key in (key for key in layer if _holds_codes(key, layer)):
            if target_of(key).key not in own:
                weights = (target_of(name).key for name in _weights_of(key) if name not in layer)
                problem = next((f"{name} would be left at random values" for name in weights if name in own), None)
            else:
                problem = _problem_loading(key, layer, own, target_of, has_decoder)
            if problem:
                raise UnsupportedSetupError(f"{key} is quantized ({layer[key].dtype}), but {problem}. {_WAY_OUT}")


def _problem_loading(
    key: str,
    layer: Mapping[str, Any],
    own: Mapping[str, Tensor],
    target_of: Callable[[str], Target],
    has_decoder: bool,
) -> str | None:
    """What would go wrong with codes that the model has a place for, or None. FP8 without scales is rightly cast."""
    codes, target = layer[key], target_of(key)
    if not isinstance(parameter := own[target.key], nn.Parameter):  # A mask.
        return None
    for other in sorted(layer):
        is_dropped = target_of(other).key not in own or (parameter.ndim == 3 and other.endswith(_DROPPED_FOR_EXPERTS))
        if is_dropped and _affects_the_weight(other, layer[other]):
            return f"{other} would be ignored"
    if has_decoder and target.converter:
        return "it has no scales" if all(name == key or name.endswith("bias") for name in layer) else None
    if codes.dtype.is_floating_point:
        is_cast = is_one_byte(parameter) and parameter.dtype != codes.dtype
    else:
        is_cast = parameter.is_floating_point() and not has_decoder
    return f"it would be cast to {parameter.dtype}" if is_cast else None


def _quantized_layers(tensors: Stored) -> Iterator[dict[str, Any]]:
    """The tensors of each layer that has codes. Of experts that are stored alike, only the first."""
    layers, seen = defaultdict[str, dict[str, Any]](dict), set()
    for key, tensor in tensors.items():
        path = key.rpartition(".")[0]
        parent = path.rpartition(".")[0]  # For `weight.absmax`, or ModelOpt's `weight_quantizer._scale`.
        layers[parent if f"{parent}.weight" in tensors else path][key] = tensor
    for layer in layers.values():
        if any(_holds_codes(key, layer) for key in layer):
            kind = frozenset((re.sub(r"experts\.\d+", "experts", key), each.dtype) for key, each in layer.items())
            if kind not in seen:
                seen.add(kind)
                yield layer


def _holds_codes(key: str, layer: Mapping[str, Any]) -> bool:
    """Whether this tensor of the layer holds quantized codes. Indices are int64, and bitsandbytes uses any dtype."""
    dtype, shape = layer[key].dtype, layer[key].shape
    is_packed = not dtype.is_floating_point and dtype.itemsize in (2, 4)
    if len(shape) < 2 or re.search("scale|zero", key.rpartition(".")[2]):
        return False
    return bool(is_one_byte(layer[key]) or is_packed or f"{key}.absmax" in layer)


def _affects_the_weight(key: str, tensor: Any) -> bool:
    name = key.rpartition(".")[2]
    if re.search(r"\.(input|output|[qkv]_bmm)_quantizer\.", key):
        return False
    if name in ("bias", "weight_zero_point"):  # Some writers store zeros for a layer that has none.
        return any(bytes_of(tensor))
    return not NOT_FOR_DECODING.fullmatch(name)


def _weights_of(key: str) -> list[str]:
    """The parameters that codes such as `layer.qweight` or `experts.down_proj_blocks` may stand for."""
    path, _, name = key.rpartition(".")
    return [f"{path}.weight", f"{path}.{name.rpartition('_')[0]}"]
