"""Puts packed layers and stacks into a model and fills them, before transformers loads the rest of the checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from quantshard.checkpoint import Request
from quantshard.formats import Packing
from quantshard.loading.load import Load
from quantshard.mapping.key_map import KeyMap
from quantshard.mapping.packings import Packed, Packer
from quantshard.mapping.stored_weights import stored_weights
from quantshard.nn import UNUSED_TENSORS, PackedLinear
from quantshard.nn.moe import llama4
from quantshard.nn.moe.expert_list import use_expert_list
from quantshard.nn.moe.experts import use_packing
from quantshard.patching import patcher

_PIECES_AHEAD = 32


def load_into(key_map: KeyMap, load: Load, state_dict: Mapping[str, Any]) -> set[str]:
    """Load the quantized weights of `state_dict` into the model, and return the keys that this has used."""
    quant_format: Any = load.quant_format
    tensors = {key: tensor for key, tensor in state_dict.items() if hasattr(tensor, "dtype")}
    weights, done = list(stored_weights(key_map, tensors, quant_format)), set[str]()
    packer = Packer(key_map, quant_format, vars(load.quantizer.quantization_config))
    if load.quantizer.pre_quantized:
        found = packer.from_quantized(weights)
    else:
        found = packer.from_unquantized(weights, with_experts=patcher.is_applied("quantize_experts"))
    for packed in found:  # Each is laid out while the one before it is being read.
        _fill(load, _install(key_map.model, packed, load.quantizer.pre_quantized), packed)
        done.update(packed.weight.keys)
    for weight in weights:
        for suffix in weight.matrices[0].keys.keys() & quant_format.unused:
            if not (weight.module is None or hasattr(weight.module, suffix) or isinstance(weight.module, nn.Linear)):
                done.add(key := weight.matrices[0].keys[suffix])
                vars(weight.module).setdefault(UNUSED_TENSORS, {})[suffix] = tensors[key][...]
    for module in filter(llama4.is_expert_list, key_map.model.modules()):
        use_expert_list(module)
    return done


def _install(model: nn.Module, packed: Packed, pre_quantized: bool) -> nn.Module:
    """Put an empty packed weight into the model, and return the module that has it."""
    weight, packing, _ = packed
    if not weight.is_stack:
        model.set_submodule(weight.key.removesuffix(".weight"), layer := PackedLinear(weight.module, packing))
        return layer
    use_packing(weight.module, weight.name, packing)
    if not pre_quantized:
        weight.module.expert_states = {}  # Marks experts that transformers could not open again.
    return weight.module


def _fill(load: Load, module: nn.Module, packed: Packed) -> None:
    (weight, packing, tensors), empty = packed, module._parameters[packed.weight.name]
    placement = load.placement(module, weight.name)
    parameter: nn.Parameter | None
    if load.slices is None:
        parameter = packing.new_weight(_pack(packing, tensors, load, module).to(placement.group.device))
    else:
        pipeline = load.slices.reader.pipeline
        pipeline.wait_for(pipeline.submitted - _PIECES_AHEAD)  # Keeps the progress bar true.
        request = Request(load.slices.reader, placement, module, empty, tensors, module.compute_dtype)
        parameter = packing.format.read(request)
    setattr(module, weight.name, parameter)
    load.keep_shard(module, weight.key)
    load.progress.count(weight.keys)


def _pack(packing: Packing, tensors: Mapping[str, Any], load: Load, module: nn.Module) -> torch.Tensor:
    """All of a packed weight's bytes, for a checkpoint that cannot be read in slices."""
    if not load.quantizer.pre_quantized:
        assert load.group
        source = tensors["weight"][...]
        matrices = (
            each.to(load.group.device, module.compute_dtype) for each in source.reshape(-1, *source.shape[-2:])
        )
        encoded = [packing.format.encode(each, {}).values() for each in matrices]
        values = (torch.stack(by_expert) for by_expert in zip(*encoded, strict=True))
        tensors = {part.suffix: value for part, value in zip(packing.parts, values, strict=True)}
    return packing.join(tensors)
