"""Puts packed layers and stacks into a model and fills them, before transformers loads the rest of the checkpoint."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from quantshard.checkpoint import Request
from quantshard.formats import Packing
from quantshard.loading.load import Load
from quantshard.mapping.key_map import PER_EXPERT, KeyMap
from quantshard.mapping.packings import Packed, Packer
from quantshard.mapping.stored_weights import stored_weights
from quantshard.nn import CHECKPOINT_KEYS, UNUSED_TENSORS, packed_layer
from quantshard.nn.moe import llama4
from quantshard.nn.moe.expert_list import use_expert_list
from quantshard.nn.moe.experts import use_packing
from quantshard.patching import patcher

_PIECES_AHEAD = 32


def load_into(key_map: KeyMap, load: Load, state_dict: Mapping[str, Any]) -> set[str]:
    """Load the quantized weights of `state_dict` into the model, and return the keys that this has used."""
    quant_format: Any = load.quant_format
    tensors = {key: tensor for key, tensor in state_dict.items() if hasattr(tensor, "dtype")}
    settings = vars(load.quantizer.quantization_config)
    weights = list(stored_weights(key_map, tensors, quant_format, settings))
    packer = Packer(key_map, quant_format, settings)
    done, origins = set[str](), dict[str, str | list[str]]()
    if load.quantizer.pre_quantized:
        found = packer.from_quantized(weights)
    else:
        found = packer.from_unquantized(weights, with_experts=patcher.is_applied("quantize_experts"))
    for packed in found:  # Each is laid out while the one before it is being read.
        _fill(load, _install(key_map.model, packed, load.quantizer.pre_quantized), packed)
        done.update(packed.weight.keys)
        path = packed.weight.key.rpartition(".")[0]
        for key, own in packed.checkpoint_keys().items():
            origins[key] = f"{path}.{own}" if isinstance(own, str) else [f"{path}.{each}" for each in own]
    for weight in weights:
        for suffix in weight.matrices[0].keys.keys() & quant_format.unused:
            key = weight.matrices[0].keys[suffix]
            if not (key in done or weight.module is None or hasattr(weight.module, suffix)):
                done.add(key)
                vars(weight.module).setdefault(UNUSED_TENSORS, {})[suffix] = tensors[key][...]
                origins[key] = f"{key_map.module_path(weight.key.rpartition('.')[0])}.{suffix}"
    if load.quantizer.pre_quantized:
        _remember_keys(key_map, origins, [key for key in tensors if key not in done])
    for module in filter(llama4.is_expert_list, key_map.model.modules()):
        use_expert_list(module)
    return done


def _remember_keys(key_map: KeyMap, origins: dict[str, str | list[str]], other_keys: list[str]) -> None:
    """Keep the model's key for each of the checkpoint's, for saving. `origins` has those of the packed layers."""
    import transformers

    for key in itertools.filterfalse(PER_EXPERT.fullmatch, other_keys):
        own, converter, _ = key_map.target(key)
        if converter is None and own in key_map.empty:
            origins[key] = own
    model, prefix = key_map.model, f"{key_map.model.base_model_prefix}."
    saved_as = [name for name in model.config.architectures or () if hasattr(transformers, name)]
    if saved_as and type(model).__name__ not in saved_as:  # It may have gained or lost its head.
        origins = {key: own for key, own in origins.items() if own != prefix + key and f"{prefix}{own}" != key}
    vars(model)[CHECKPOINT_KEYS] = origins


def _install(model: nn.Module, packed: Packed, pre_quantized: bool) -> nn.Module:
    """Put an empty packed weight into the model, and return the module that has it."""
    weight, packing, _ = packed
    if not weight.is_stack:
        model.set_submodule(weight.key.removesuffix(".weight"), layer := packed_layer(weight.module, packing))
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
