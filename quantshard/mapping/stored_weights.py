"""Groups a checkpoint's tensors by the parameter that they stand for, and settles how their matrices are oriented.

A checkpoint may have hundreds of thousands of keys, so transformers' patterns see only one expert of each layer.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from quantshard.architectures import fused_experts, is_transposed
from quantshard.checkpoint import StoredTensor, fuse_experts
from quantshard.formats import REGROUPED_SCALES, Format, Settings, Site
from quantshard.mapping.head_blocks import regrouped_scales
from quantshard.mapping.key_map import PER_EXPERT, KeyMap, is_joining, is_transposing, module_of


class StoredMatrix(NamedTuple):
    """The tensors of one linear layer, of one expert's projection, or of one fused stack."""

    key: str
    """The key that it has, or would have, in a 16-bit checkpoint."""
    names: tuple[str, ...]
    """The paths by which a quantization config may name it."""
    keys: dict[str, str]
    """Its tensors' keys in the checkpoint, by the suffix that a linear layer's would have, such as `qweight`."""
    tensors: dict[str, Any]
    """Its tensors, by the same suffixes."""


@dataclass
class StoredWeight:
    """One parameter of the model, and where it is in the checkpoint."""

    key: str
    module: Any
    """None if the model has no such module."""
    shape: tuple[int, ...]
    """The parameter's. Empty if the model has no such parameter."""
    transposed: bool
    """Whether the parameter's matrices are the transposes of the stored ones, once those are decoded."""
    matrices: list[StoredMatrix]
    """One, or one for each of its `projections`. In a stack that is stored per expert, each expert's in turn."""
    is_stack: bool = False
    projections: list[str] = field(default_factory=list)
    """The names of the projections that the checkpoint keeps apart, in the order of the parameter's outputs."""
    is_per_expert: bool = False
    module_keys: dict[str, str] = field(default_factory=dict)
    """For a fused stack, the key that each suffix has within the module, such as `down_proj_blocks`."""
    converted: bool = False
    """Whether transformers splits, joins or reorders the values in a way that this map does not follow."""
    problem: str = ""
    """Says which experts or projections are missing or left over."""

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def keys(self) -> list[str]:
        return [key for matrix in self.matrices for key in matrix.keys.values()]

    def site(self, matrix: StoredMatrix, settings: Settings) -> Site:
        """One of its matrices, as a format sees it."""
        outputs, inputs = self.shape[-2:][:: -1 if self.transposed else 1]
        experts = self.shape[0] if self.is_stack and not self.is_per_expert else None
        return Site(matrix.names, outputs // (len(self.projections) or 1), inputs, settings, experts, self.module)

    def require_all(self) -> None:
        if self.problem:
            raise ValueError(self.problem)

    def unquantized(self) -> Any:
        """Its 16-bit values as one tensor in the stored orientation, still unread. None if it has other tensors."""
        if self.problem or any(matrix.tensors.keys() != {"weight"} for matrix in self.matrices):
            return None
        tensors, count = [matrix.tensors["weight"] for matrix in self.matrices], len(self.projections)
        rows = [tensors[position::count] for position in range(count)]
        if rows and not isinstance(tensors[0], StoredTensor):
            return torch.cat([torch.stack(row) for row in rows], dim=1)
        return fuse_experts(rows) if rows else tensors[0]


def stored_weights(
    key_map: KeyMap, tensors: Mapping[str, Any], quant_format: Format, settings: Settings
) -> Iterator[StoredWeight]:
    """From the checkpoint to the model: the stacks of experts, then all other tensors, grouped by module."""
    rest, layers = dict(tensors), defaultdict[str, dict[str, str]](dict)
    for find in (per_expert_stacks, functools.partial(_fused_stacks, quant_format)):
        for stack in find(key_map, rest):
            yield stack
            for key in stack.keys:
                del rest[key]
    for key in rest:
        layers[module_of(key)][key.removeprefix(f"{module_of(key)}.")] = key
    weights = {path: _layer(key_map, path, keys, tensors) for path, keys in layers.items()}
    for path, scales in regrouped_scales(key_map, rest, settings):
        weights[path].matrices[0].tensors[REGROUPED_SCALES] = scales
    yield from _with_projections_joined(key_map, weights.values())


def expected_weights(key_map: KeyMap) -> Iterator[StoredWeight]:
    """From the model to the checkpoint: each stack and linear layer under its published name, without tensors."""
    for path, module, name in fused_experts(key_map.model):
        source, *others = key_map.sources(key := f"{path}.{name}")
        converter, per_expert = key_map.target(source).converter, PER_EXPERT.fullmatch(source)
        is_followed = key_map.expert_place(per_expert[1], per_expert[3]) if per_expert else _is_followed(converter)
        is_followed = is_followed or is_joining(converter)
        names = (*_stack_names(path, name), *(each.removesuffix(".weight") for each in (source, *others)))
        shape, matrix = tuple(module.get_parameter(name).shape), StoredMatrix(source, names, {}, {})
        yield StoredWeight(key, module, shape, is_transposed(module), [matrix], True, converted=not is_followed)
    for path, module in key_map.modules.items():
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":
            source, *others = key_map.sources(key := f"{path}.weight")
            matrix = StoredMatrix(source, (*(each.rpartition(".")[0] for each in (source, *others)), path), {}, {})
            shape, converter = tuple(module.weight.shape), key_map.target(source).converter
            converted = converter is not None and not is_joining(converter)
            yield StoredWeight(key, module, shape, is_transposed(module), [matrix], converted=converted)


def _layer(key_map: KeyMap, path: str, keys: dict[str, str], tensors: Mapping[str, Any]) -> StoredWeight:
    key, converter, _ = key_map.target(f"{path}.weight")
    own_path = key_map.module_path(key.rpartition(".")[0])
    # A bias that the model has no place for stays with the layer: AutoGPTQ wrote zeros, which the format checks.
    if "bias" in keys and (key not in key_map.empty or key_map.target(keys["bias"]).key in key_map.empty):
        del keys["bias"]
    names = path, key_map.renamed(f"{path}.weight").removesuffix(".weight") if own_path is None else own_path
    matrix = StoredMatrix(f"{path}.weight", names, keys, {suffix: tensors[each] for suffix, each in keys.items()})
    module, shape = key_map.modules.get(own_path), tuple(getattr(key_map.empty.get(key), "shape", ()))
    transposed = len(shape) == 2 and converter is None and is_transposed(module)
    return StoredWeight(key, module, shape, transposed, [matrix], converted=converter is not None)


def _with_projections_joined(key_map: KeyMap, weights: Iterable[StoredWeight]) -> Iterator[StoredWeight]:
    """Make one weight of each gate and up projection that the model joins, as MiniMax-M3 and Step-3.7 do."""
    halves = defaultdict[str, dict[int, StoredWeight]](dict)
    for weight in weights:
        if weight.converted and weight.shape and is_joining((to := key_map.target(weight.matrices[0].key)).converter):
            halves[weight.key][to.source] = weight
        else:
            yield weight
    for key, found in halves.items():
        first, matrices = found[min(found)], [found[position].matrices[0] for position in sorted(found)]
        names = [matrix.key.split(".")[-2] for matrix in matrices]
        problem = "" if names[1:] else f"the checkpoint has only {matrices[0].names[0]} of {key}"
        is_stack = len(first.shape) == 3
        yield replace(first, matrices=matrices, is_stack=is_stack, projections=names, converted=False, problem=problem)


def _stacks(key_map: KeyMap) -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    found = fused_experts(key_map.model)
    return {f"{path}.{name}": (module, tuple(module._parameters[name].shape)) for path, module, name in found}


def _stack_names(path: str, name: str) -> tuple[str, str]:
    """A config may name a stack of experts, or the layers that each expert once had."""
    return f"{path}.{name}", f"{path}.0.{name.removeprefix('gate_')}"


def per_expert_stacks(key_map: KeyMap, tensors: Mapping[str, Any]) -> list[StoredWeight]:
    """The stacks that have tensors for each expert, such as `experts.0.gate_proj.weight`."""
    groups: dict[tuple[str, str], dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for key in tensors if (stacks := _stacks(key_map)) else ():
        if match := PER_EXPERT.fullmatch(key):
            groups[match[1], match[3]][int(match[2])][match[4]] = key
    by_stack = defaultdict[tuple[str, int], list[tuple[str, str]]](list)
    for place, group in sorted((place, group) for group in groups if (place := key_map.expert_place(*group))):
        by_stack[place.key, place.projections].append(group)
    return [
        _per_expert(key_map, key, *stacks[key], count, {group: groups[group] for group in own}, tensors)
        for (key, count), own in by_stack.items()
        if key in stacks
    ]


def _per_expert(
    key_map: KeyMap,
    key: str,
    module: nn.Module,
    shape: tuple[int, ...],
    count: int,
    groups: Mapping[tuple[str, str], dict[int, dict[str, str]]],
    tensors: Mapping[str, Any],
) -> StoredWeight:
    """`groups` has the checkpoint's keys by (path, projection), expert and suffix. There must be `count` groups."""
    weight = StoredWeight(key, module, shape, is_transposed(module), [], is_stack=True, is_per_expert=True)
    own_path = key.rpartition(".")[0]
    for (path, projection), experts in groups.items():
        weight.projections.append(own := key_map.renamed(f"{path}.0.{projection}.weight").split(".")[-2])
        for index, keys in experts.items():
            names = tuple(dict.fromkeys([f"{path}.{index}.{projection}", f"{own_path}.{index}.{own}"]))
            values = {suffix: tensors[each] for suffix, each in keys.items()}
            weight.matrices.append(StoredMatrix(f"{names[0]}.weight", names, keys, values))
        if not weight.problem and (odd := experts.keys() ^ set(range(shape[0]))):
            state = "is in the checkpoint" if min(odd) in experts else "is missing from the checkpoint"
            weight.problem = f"{path}.{min(odd)}.{projection} {state}, but the model has {shape[0]} experts"
    if len(groups) < count:
        weight.problem = f"{path} has only {', '.join(name for _, name in groups)} of {key} in the checkpoint"
    weight.matrices.sort(key=lambda matrix: int(matrix.key.rsplit(".", 3)[1]))
    return weight


def _fused_stacks(quant_format: Format, key_map: KeyMap, tensors: Mapping[str, Any]) -> list[StoredWeight]:
    """The stacks whose tensors each have all experts, such as `experts.gate_up_proj_blocks`."""
    groups = defaultdict[str, dict[str, str]](dict)
    for key in tensors if (stacks := _stacks(key_map)) else ():
        match = re.fullmatch(r"(.*)\.((\w*?_proj|weight)(?:[._]\w+)?)", _renamed_with_weight(key_map, key))
        if match and (own := f"{(path := key_map.module_path(match[1]))}.{match[3]}") in stacks:
            is_bias = match[2] != match[3] and f"{path}.{match[2]}" in key_map.empty
            groups[own] |= {} if is_bias else {match[2]: key}
    return [
        _fused(key_map, key, *stacks[key], keys, tensors, quant_format)
        for key, keys in groups.items()
        if keys and all(_is_followed(key_map.target(each).converter) for each in keys.values())
    ]


def _renamed_with_weight(key_map: KeyMap, key: str) -> str:
    """A key such as `weight_scale` goes where its `weight` does, even if transformers has no renaming for it."""
    renamed, (path, found, rest) = key_map.renamed(key), key.rpartition(".weight_")
    is_left = found and renamed.endswith(found + rest)
    return f"{key_map.renamed(f'{path}.weight')}_{rest}" if is_left else renamed


def _is_followed(converter: Any) -> bool:
    return converter is None or is_transposing(converter.operations)


def _fused(
    key_map: KeyMap,
    key: str,
    module: nn.Module,
    shape: tuple[int, ...],
    stored_keys: dict[str, str],
    tensors: Mapping[str, Any],
    quant_format: Format,
) -> StoredWeight:
    """`stored_keys` has the checkpoint's keys by the module's."""
    path, _, name = key.rpartition(".")
    module_keys = {_suffix(quant_format, each.removeprefix(name)): each for each in stored_keys}
    keys = {suffix: stored_keys[each] for suffix, each in module_keys.items()}
    values, (first, stored) = {suffix: tensors[each] for suffix, each in keys.items()}, next(iter(stored_keys.items()))
    plain_key = stored_keys.get(name) or stored.removesuffix(first) + name
    matrix = StoredMatrix(plain_key, (plain_key.removesuffix(".weight"), *_stack_names(path, name)), keys, values)
    # A tensor under the stack's own name is oriented as the 16-bit one. Other codes, and those of a format that
    # reorders them, are (out, in) like a linear layer's.
    keeps_order = name in stored_keys and not (quant_format.quantizes_on_load and quant_format.is_quantized(values))
    transposed = key_map.transposes(keys["weight"], values["weight"].shape) if keeps_order else is_transposed(module)
    return StoredWeight(key, module, shape, transposed, [matrix], True, module_keys=module_keys)


def _suffix(quant_format: Format, rest: str) -> str:
    """What a linear layer would call the tensor whose key has `rest` after the stack's name."""
    is_of_weight = not rest or f"weight{rest}" in quant_format.marks
    return f"weight{rest}" if is_of_weight and rest[1:] not in quant_format.marks else rest[1:]
