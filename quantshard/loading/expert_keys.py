"""Finds the tensors of each stack of experts among a checkpoint's keys, which may be hundreds of thousands.

transformers matches its patterns against each key. Here they see one expert of each layer.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from quantshard import core
from quantshard.loading.model_keys import ModelKeys, Target

PER_EXPERT = re.compile(r"(.*experts)\.(\d+)\.([^.]+)\.([^.]+)")
_USUAL_PROJECTIONS = {"gate_proj": ("gate_up_proj", 0), "up_proj": ("gate_up_proj", 1), "down_proj": ("down_proj", 0)}

ByExpert = dict[int, dict[str, Any]]
"""Each expert's tensors for one projection, by suffix."""


@dataclass
class StackKeys:
    path: str
    module: nn.Module
    name: str
    shape: tuple[int, ...]
    keys: list[str] = field(default_factory=list)
    """All that it has in the checkpoint."""

    @property
    def key(self) -> str:
        return f"{self.path}.{self.name}"

    @property
    def outputs_and_inputs(self) -> tuple[int, int]:
        return (self.shape[2], self.shape[1]) if core.has_inputs_first(self.module) else (self.shape[1], self.shape[2])


@dataclass
class PerExpert(StackKeys):
    """A stack with tensors for each expert, such as `experts.0.gate_proj.weight`."""

    stem: str = ""
    """The checkpoint's path of the experts."""
    projections: dict[str, ByExpert] = field(default_factory=dict)
    """In the order of the stack's outputs."""
    count: int = 1
    """How many projections it must have."""

    def require_all(self) -> None:
        if len(self.projections) < self.count:
            raise ValueError(f"{self.stem} has only {', '.join(self.projections)} of {self.key} in the checkpoint")
        for projection, experts in self.projections.items():
            for index in sorted(experts.keys() ^ set(range(self.shape[0]))):
                state = "is in the checkpoint" if index in experts else "is missing from the checkpoint"
                raise ValueError(
                    f"{self.stem}.{index}.{projection} {state}, but the model has {self.shape[0]} experts"
                )

    def fused(self) -> Any:
        """Its weights as one tensor, which is unread if they are. None unless that is all that it has."""
        experts = [
            [by_index.get(index, {}) for index in range(len(by_index))] for by_index in self.projections.values()
        ]
        if len(experts) < self.count or any(each.keys() != {"weight"} for row in experts for each in row):
            return None
        weights = [[each["weight"] for each in row] for row in experts]
        if not isinstance(weights[0][0], core.StoredTensor):
            return torch.cat([torch.stack(row) for row in weights], dim=1)
        return core.fuse_experts(weights)


@dataclass
class Fused(StackKeys):
    """A stack with tensors for all experts, such as `experts.gate_up_proj_blocks`."""

    tensors: dict[str, Any] = field(default_factory=dict)
    """By the rest of their keys, from the stack's name on."""
    is_flipped: bool = False
    """Whether transformers would transpose the tensor that has the stack's own name."""


def _stacks(names: ModelKeys) -> dict[str, tuple[str, nn.Module, str, tuple[int, ...]]]:
    found = core.fused_experts(names.model)
    return {
        f"{path}.{name}": (path, module, name, tuple(module._parameters[name].shape)) for path, module, name in found
    }


def per_expert(names: ModelKeys, tensors: Mapping[str, Any]) -> list[PerExpert]:
    if not (stacks := _stacks(names)):
        return []
    groups: dict[tuple[str, str], ByExpert] = defaultdict(lambda: defaultdict(dict))
    for key, tensor in tensors.items():
        if match := PER_EXPERT.fullmatch(key):
            stem, index, projection, suffix = match.groups()
            groups[stem, projection][int(index)][suffix] = tensor
    places = [(place, *group) for group in groups if (place := place_of(names, *group)) and place[0] in stacks]
    found: dict[str, PerExpert] = {}
    for (key, _, count), stem, projection in sorted(places):
        stack = found.setdefault(key, PerExpert(*stacks[key], stem=stem, count=count))
        experts = stack.projections[projection] = dict(groups[stem, projection])
        stack.keys += [f"{stem}.{index}.{projection}.{suffix}" for index, own in experts.items() for suffix in own]
    return list(found.values())


def place_of(names: ModelKeys, stem: str, projection: str) -> tuple[str, int, int] | None:
    """The key of the stack, the projection's place in it, and the number of places."""
    target = names.target(f"{stem}.0.{projection}.weight")
    if target.converter:
        count = len(target.converter.source_patterns)
        return (target.key, target.source, count) if is_fusing(target.converter.operations, count) else None
    path = names.module_path(names.renamed(f"{stem}.0.{projection}.weight").rsplit(".", 3)[0])
    if (
        path is None
        or projection not in _USUAL_PROJECTIONS
        or not getattr(names.modules[path], "is_concatenated", True)
    ):
        return None
    name, place = _USUAL_PROJECTIONS[projection]
    return f"{path}.{name}", place, len(name.split("_")) - 1


def fused(names: ModelKeys, tensors: Mapping[str, Any]) -> list[Fused]:
    """Without the stacks that transformers changes in any way but by transposing."""
    stacks, found, others = _stacks(names), dict[str, Fused](), set[str]()
    for key, tensor in tensors.items() if stacks else ():
        match = re.fullmatch(r"(.*)\.((\w*?_proj|weight)(?:[._]\w+)?)", names.renamed(key))
        path = match and names.module_path(match[1])
        if not (match and (own := f"{path}.{match[3]}") in stacks):
            continue
        if match[2] != match[3] and f"{path}.{match[2]}" in names.empty:  # A bias.
            continue
        stack, target = found.setdefault(own, Fused(*stacks[own])), names.target(key)
        stack.tensors[match[2]] = tensor
        stack.keys.append(key)
        if target.converter and not is_transposing(target.converter.operations):
            others.add(own)
        elif target.converter and match[2] == stack.name:
            stack.is_flipped = flips(target.converter.operations[0], tensor.shape, stack.shape)
    return [stack for key, stack in found.items() if key not in others]


def is_transposing(operations: Sequence[Any]) -> bool:
    names = [type(operation).__name__ for operation in operations]
    return names == ["Transpose"] and {operations[0].dim0, operations[0].dim1} == {1, 2}


def flips(transpose: object, stored: Sequence[int], wanted: Sequence[int]) -> bool:
    return not (getattr(transpose, "check_dims", False) and tuple(stored) == tuple(wanted))


def is_fusing(operations: Sequence[object], projections: int) -> bool:
    steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in operations]
    return steps == [("MergeModulelist", 0), ("Concatenate", 1)][: min(projections, 2)]


def fuse_unquantized(names: ModelKeys, tensors: dict[str, Any]) -> dict[str, core.StoredTensor]:
    """Replace each stack's unread weights with one tensor, where transformers can take that. Returns the new ones."""
    new = {}
    for stack in per_expert(names, tensors):
        is_plain = stack.key not in tensors and names.target(stack.key) == Target(stack.key)
        is_unread = all(isinstance(tensors[key], core.StoredTensor) for key in stack.keys)
        if is_plain and is_unread and (whole := stack.fused()) is not None:
            # Without a converter, as for Kimi-K2, transformers would leave the experts at random values.
            if names.target(stack.keys[0]).converter:
                names.keep_converter(stack.keys[0])
            elif core.has_inputs_first(stack.module):
                whole = whole.transposed()
            for key in stack.keys:
                del tensors[key]
            tensors[stack.key] = new[stack.key] = whole
    return new
