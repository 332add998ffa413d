"""Turns a quantized checkpoint's tensors into those of a 16-bit one, none of which is decoded yet."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantshard import core
from quantshard.errors import CommandError
from quantshard.loading import expert_keys, packed_experts
from quantshard.loading.model_keys import ModelKeys
from quantshard.merging import lazy


def decoded(
    names: ModelKeys, tensors: core.Stored, settings: core.Settings, dtype: torch.dtype
) -> dict[str, lazy.Value]:
    weights = core.format_for(settings)
    assert weights is not None
    try:
        return _decoded(names, weights, tensors, settings, dtype)
    except (TypeError, LookupError, ArithmeticError) as error:  # As for a block size of 0.
        raise CommandError(f"the base's quantization config does not describe its tensors: {error!r}") from error


def _decoded(
    names: ModelKeys, weights: core.Format, tensors: core.Stored, settings: core.Settings, dtype: torch.dtype
) -> dict[str, lazy.Value]:
    rest, result = dict(tensors), dict[str, lazy.Value]()
    if isinstance(weights, core.LayerFormat):
        result |= _take_stacks(names, weights, settings, rest, dtype)
    layers: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, tensor in rest.items():
        path = key.rpartition(".weight.")[0] or key.rpartition(".")[0]
        layers[path][key.removeprefix(f"{path}.")] = tensor
    for path, stored in layers.items():
        result |= _layer(names, weights, settings, path, stored, dtype)
    return result


def _lazy(opened: core.Opened, stored: core.Stored, dtype: torch.dtype, experts: int | None = None) -> lazy.Lazy:
    def read(matrix: int, outputs: range, inputs: range) -> Tensor:
        own = {suffix: lazy.view(each)[... if experts is None else matrix] for suffix, each in stored.items()}
        return opened.window(own, outputs, inputs).to(dtype)

    return lazy.Lazy(opened.shape if experts is None else (experts, *opened.shape), dtype, read)


def _take_stacks(
    names: ModelKeys, weights: core.LayerFormat, settings: core.Settings, tensors: dict[str, Any], dtype: torch.dtype
) -> dict[str, lazy.Value]:
    found = dict[str, lazy.Value]()
    for stack in expert_keys.fused(names, tensors):
        stored = {suffix: stack.tensors[key] for suffix, key in packed_experts.keys_by_suffix(weights, stack).items()}
        if weights.is_quantized(stored):
            site, is_flipped = packed_experts.fused_site(weights, settings, stack)
            by_expert = {suffix: each for suffix, each in stored.items() if each.shape}
            value = _lazy(weights.open_site(site, stored), by_expert, dtype, site.experts)
            key = stack.keys[0].removesuffix(next(iter(stack.tensors))) + stack.name
            # transformers transposes some checkpoints' stacks as it loads them.
            found[key] = value if is_flipped == stack.is_flipped else lazy.flipped(value)
            for own in stack.keys:
                del tensors[own]
    return found


def _layer(
    names: ModelKeys,
    weights: core.Format,
    settings: core.Settings,
    path: str,
    stored: Mapping[str, Any],
    dtype: torch.dtype,
) -> dict[str, lazy.Value]:
    key, prefix = f"{path}.weight", f"{path}." if path else ""
    target = names.target(key).key
    # AutoGPTQ wrote a bias of zeros for every layer. The format checks that.
    has_bias = "bias" in stored and (target not in names.empty or names.target(f"{path}.bias").key in names.empty)
    packed = {suffix: each for suffix, each in stored.items() if not (suffix == "bias" and has_bias)}
    own_path = names.renamed(key).removesuffix(".weight")
    if (opened := weights.open((path, names.module_path(own_path) or own_path), packed, settings)) is None:
        unused = getattr(weights, "unused", ())
        kept = (
            suffix for suffix in stored if suffix not in unused or names.target(prefix + suffix).key in names.empty
        )
        return {prefix + suffix: stored[suffix] for suffix in kept}
    value = _lazy(opened, packed, dtype)
    is_conv1d = type(names.modules.get(target.removesuffix(".weight"))).__name__ == "Conv1D"
    return {key: lazy.flipped(value) if is_conv1d else value} | ({f"{path}.bias": stored["bias"]} if has_bias else {})
