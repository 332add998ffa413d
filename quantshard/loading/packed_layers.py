"""Puts packed layers into a model and fills them, before transformers loads the rest of the checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from quantshard import core
from quantshard.loading.load import Load
from quantshard.loading.packed_keys import Found, Keys

_PIECES_AHEAD = 32


def load_into(model: nn.Module, load: Load, state_dict: Mapping[str, Any], conversions: Iterable[Any]) -> set[str]:
    """Returns the checkpoint's keys that are dealt with."""
    weights, settings = load.weights, vars(load.quantizer.quantization_config)
    assert isinstance(weights, core.LayerFormat)
    tensors = {key: load.stored.get(key, value) for key, value in state_dict.items()}
    keys = Keys(model, conversions, weights, {key: each for key, each in tensors.items() if hasattr(each, "dtype")})
    is_packed = load.quantizer.pre_quantized
    done = set()
    for found in keys.packed(settings) if is_packed else keys.to_pack(settings):
        layer = _replace(model, weights, found, is_packed)
        load.keep_share(layer, f"{found.site.names[-1]}.weight", weight := _read(load, weights, layer, found.stored))
        layer.weight = weight
        done |= (own := {f"{found.site.names[0]}.{suffix}" for suffix in found.stored})
        load.progress.count(own)
    for key, (module, suffix) in keys.unused().items():
        vars(module).setdefault(core.UNUSED_TENSORS, {})[suffix] = tensors[key][...]
        done.add(key)
    return done


def _replace(model: nn.Module, weights: core.LayerFormat, found: Found, is_packed: bool) -> core.PackedLinear:
    (site, stored), path = found, found.site.names[-1]
    if not is_packed:
        core.Parts(site.names[0], stored).take("weight", core.FLOATS, (site.outputs, site.inputs))
    layer = core.PackedLinear(model.get_submodule(path), weights.packing(site, stored if is_packed else None))
    model.set_submodule(path, layer)
    return layer


def _read(load: Load, weights: core.LayerFormat, layer: core.PackedLinear, stored: core.Stored) -> nn.Parameter:
    assert load.group
    if load.slices is None:
        return layer.new_weight(weights.pack(layer, stored, load.group.device))
    pipeline = load.slices.reader.pipeline
    pipeline.wait_for(pipeline.submitted - _PIECES_AHEAD)  # Keeps the progress bar true.
    return weights.read(core.Request(load.slices.reader, layer, layer.weight, stored, layer.compute_dtype))
