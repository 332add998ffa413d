"""Puts packed layers and stacks into a model and fills them, before transformers loads the rest of the checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from quantshard import core, ledger
from quantshard.core import llama4
from quantshard.loading import packed_experts
from quantshard.loading.load import Load
from quantshard.loading.model_keys import ModelKeys
from quantshard.loading.packed_keys import Found, Keys

_PIECES_AHEAD = 32


def load_into(names: ModelKeys, load: Load, state_dict: Mapping[str, Any]) -> set[str]:
    """Returns the checkpoint's keys that are dealt with."""
    weights, settings, model = load.weights, vars(load.quantizer.quantization_config), names.model
    assert isinstance(weights, core.LayerFormat)
    tensors = {key: tensor for key, tensor in state_dict.items() if hasattr(tensor, "dtype")}
    is_packed = load.quantizer.pre_quantized
    done = _load_stacks(names, load, weights, tensors) if is_packed or ledger.is_applied("quantize_experts") else set()
    keys = Keys(names, weights, {key: tensor for key, tensor in tensors.items() if key not in done})
    layers = keys.packed(settings) if is_packed else keys.to_pack(settings)
    if is_packed and not (layers or done):
        keys.refuse_float_checkpoint(settings)
    for found in layers:
        layer = _replace(model, weights, found, is_packed)
        _fill(load, weights, layer, f"{found.site.names[-1]}.weight", found.stored, layer.compute_dtype)
        done |= (own := {f"{found.site.names[0]}.{suffix}" for suffix in found.stored})
        load.progress.count(own)
    for key, (module, suffix) in keys.unused().items():
        vars(module).setdefault(core.UNUSED_TENSORS, {})[suffix] = tensors[key][...]
        done.add(key)
    for module in filter(llama4.is_expert_list, model.modules()):
        core.use_expert_list(module)
    return done


def _load_stacks(names: ModelKeys, load: Load, weights: core.LayerFormat, tensors: Mapping[str, Any]) -> set[str]:
    done, find = set(), packed_experts.packed if load.quantizer.pre_quantized else packed_experts.to_pack
    for stack, packing, stored in find(names, weights, vars(load.quantizer.quantization_config), tensors):
        core.use_packing(stack.module, stack.name, packing)
        if not load.quantizer.pre_quantized:
            stack.module.expert_states = {}  # Marks experts that transformers could not open again.
        _fill(load, weights, stack.module, stack.key, stored, stack.module.compute_dtype)
        done.update(stack.keys)
        load.progress.count(stack.keys)
    return done


def _replace(model: nn.Module, weights: core.LayerFormat, found: Found, is_packed: bool) -> core.PackedLinear:
    (site, stored), path = found, found.site.names[-1]
    if not is_packed:
        core.Parts(site.names[0], stored).take("weight", core.FLOATS, (site.outputs, site.inputs))
    layer = core.PackedLinear(model.get_submodule(path), weights.packing(site, stored if is_packed else None))
    model.set_submodule(path, layer)
    return layer


def _fill(
    load: Load, weights: core.LayerFormat, module: nn.Module, key: str, stored: core.Stored, dtype: torch.dtype
) -> None:
    assert load.group
    empty = module._parameters[name := key.rpartition(".")[2]]
    if load.slices is None:
        weight = empty.packing.new_weight(weights.pack(empty.packing, stored, load.group.device, dtype))
    else:
        pipeline = load.slices.reader.pipeline
        pipeline.wait_for(pipeline.submitted - _PIECES_AHEAD)  # Keeps the progress bar true.
        weight = weights.read(core.Request(load.slices.reader, module, empty, stored, dtype))
    load.keep_share(module, key, weight)
    setattr(module, name, weight)
