"""Translates single keys between a checkpoint and a model, by transformers' own renamings and converters."""

import copy
import functools
import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from quantshard.patching.requirements import is_installed

PER_EXPERT = re.compile(r"(.*experts)\.(\d+)\.([^.]+)\.([^.]+)")
"""A key such as `model.layers.0.mlp.experts.7.gate_proj.weight`: path, expert, projection and suffix."""
_USUAL_PROJECTIONS = {"gate_proj": ("gate_up_proj", 0), "up_proj": ("gate_up_proj", 1), "down_proj": ("down_proj", 0)}


class Target(NamedTuple):
    """Where a checkpoint's key goes in the model."""

    key: str
    converter: Any = None
    """transformers' `WeightConverter`, if it changes the values on the way."""
    source: int = 0
    """Which of the converter's source patterns the key matches."""


class ExpertPlace(NamedTuple):
    """Where a per-expert projection goes: part `position` of `projections` along the outputs of the stack `key`."""

    key: str
    position: int
    projections: int


class KeyMap:
    """For transformers 5. `key_map_for` makes the right one for the installed release."""

    def __init__(self, model: nn.Module, conversions: Sequence[Any]) -> None:
        self.model, self.modules, self._conversions = model, dict(model.named_modules()), conversions
        self._renamings = [each for each in conversions if not hasattr(each, "operations")]
        # A converter that has matched a key is reversed in `save_pretrained`, so copies do the matching.
        self._converters = {copy.deepcopy(each): each for each in conversions if hasattr(each, "operations")}
        self.expert_place = functools.cache(self._expert_place)
        self._ways_back: dict[str, list[Sequence[Any]]] = {}

    @functools.cached_property
    def empty(self) -> dict[str, Any]:
        """The model's parameters and buffers by key, before they are loaded."""
        return self.model.state_dict(keep_vars=True)

    def target(self, key: str) -> Target:
        """From a checkpoint's key to the model's."""
        converters, prefix = list(self._converters), self.model.base_model_prefix
        renamed, pattern = _rename(key, self._renamings, converters, prefix, self.empty)
        if pattern is None or (renamed not in self.empty and key in self.empty):
            return Target(key if renamed not in self.empty and key in self.empty else renamed)
        converter = next(each for each in converters if pattern in each.source_patterns)
        return Target(renamed, self._converters[converter], converter.source_patterns.index(pattern))

    def sources(self, key: str) -> list[str]:
        """From a model's key to those that a published checkpoint may have. If several go into it, the first's."""
        if not self._reversed:
            return [key]
        unconverted = _rename(key, [], [each for each in self._reversed if hasattr(each, "operations")])[0]
        if (kind := re.sub(r"layers\.\d+", "layers", key)) not in self._ways_back:
            self._ways_back[kind] = self._find_ways_back(key, unconverted)
        return [_rename(unconverted, way, [])[0].replace("*", "0") for way in self._ways_back[kind]] or [key]

    def _find_ways_back(self, key: str, unconverted: str) -> list[Sequence[Any]]:
        """The combinations of reversed renamings that give a source of `key`, the longest first.

        One may match without being meant for this layer, as that of `blocks` does outside Kimi-K2.5's vision tower.
        """
        matching, guess = [], unconverted
        for renaming in (each for each in self._reversed if not hasattr(each, "operations")):
            guess, before = renaming.rename_source_key(guess)[0], guess
            matching += [renaming] if guess != before else []
        ways = (way for count in range(len(matching), -1, -1) for way in itertools.combinations(matching, count))
        return [way for way in ways if self.target(_rename(unconverted, way, [])[0].replace("*", "0")).key == key]

    @functools.cached_property
    def _reversed(self) -> list[Any]:
        transforms = []
        for conversion in reversed(self._conversions):
            with suppress(NotImplementedError):  # Not every operation has a reverse.
                transforms.append(conversion.reverse_transform())
        return transforms

    def renamed(self, key: str) -> str:
        """A checkpoint's key after the renamings, and before any converter."""
        return _rename(key, self._renamings, [])[0]

    def module_path(self, renamed: str) -> str | None:
        """The model's path for a renamed one. The checkpoint may have a head that the model lacks, or the reverse."""
        prefix = f"{self.model.base_model_prefix}."
        return next(filter(self.modules.__contains__, (renamed, prefix + renamed, renamed.removeprefix(prefix))), None)

    def transposes(self, key: str, shape: Sequence[int]) -> bool:
        """Whether transformers transposes the matrices of this stored tensor as it loads it."""
        own, converter, _ = self.target(key)
        return own in self.empty and transposes(getattr(converter, "operations", ()), shape, self.empty[own].shape)

    def _expert_place(self, path: str, projection: str) -> ExpertPlace | None:
        """The stack for the keys `{path}.N.{projection}.*`. None unless it is just those matrices, stacked."""
        key, converter, position = self.target(first := f"{path}.0.{projection}.weight")
        if converter:
            count = len(converter.source_patterns)
            return ExpertPlace(key, position, count) if is_fusing(converter.operations, count) else None
        own = self.module_path(self.renamed(first).rsplit(".", 3)[0])
        if own is None or projection not in _USUAL_PROJECTIONS:
            return None
        name, position = _USUAL_PROJECTIONS[projection]
        is_stacked = f"{own}.{name}" in self.empty and getattr(self.modules[own], "is_concatenated", True)
        return ExpertPlace(f"{own}.{name}", position, name.count("_")) if is_stacked else None

    def keep_converter(self, key: str) -> None:
        """Have `save_pretrained` reverse the conversion of `key`, though transformers will not see that key."""
        self.target(key).converter.rename_source_key(self.renamed(key))


class _KeyMapV4(KeyMap):
    """transformers 4 renames keys, but converts nothing."""

    def renamed(self, key: str) -> str:
        key = re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", key))
        patterns = getattr(self.model, "_checkpoint_conversion_mapping", None) or {}
        return next((re.sub(old, new, key) for old, new in patterns.items() if re.search(old, key)), key)

    def target(self, key: str) -> Target:
        path, dot, name = self.renamed(key).rpartition(".")
        return Target(key if key in self.empty else f"{self.module_path(path) or path}{dot}{name}")


def key_map_for(model: nn.Module, conversions: Sequence[Any] | None = None) -> KeyMap:
    """The map with the `conversions` of a load in progress, or by default with those that transformers would use."""
    if conversions is None and is_installed("transformers<5"):
        return _KeyMapV4(model, ())
    from transformers.conversion_mapping import get_model_conversion_mapping

    return KeyMap(model, get_model_conversion_mapping(model) if conversions is None else conversions)


def module_of(key: str) -> str:
    """The path of the module that a checkpoint's key belongs to. bitsandbytes has keys like `layer.weight.absmax`."""
    return key.rpartition(".weight.")[0] or key.rpartition(".")[0]


def _rename(key: str, *arguments: object) -> tuple[str, str | None]:
    from transformers.core_model_loading import rename_source_key

    return rename_source_key(key, *arguments)


def is_fusing(operations: Sequence[object], projections: int) -> bool:
    """Whether a converter's operations only stack the experts, and then join the projections along the outputs."""
    steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in operations]
    return steps == [("MergeModulelist", 0), ("Concatenate", 1)][: min(projections, 2)]


def is_joining(converter: Any) -> bool:
    """Whether a converter only joins the gate and up projections along their outputs, of a layer or of a stack."""
    names = [type(operation).__name__ for operation in getattr(converter, "operations", ())]
    if names != ["Concatenate"] or len(converter.source_patterns) != 2:
        return False
    target = converter.target_patterns[0]
    return target.endswith({0: "gate_up_proj.weight", 1: "experts.gate_up_proj"}.get(converter.operations[0].dim, ()))


def is_transposing(operations: Sequence[Any]) -> bool:
    """Whether a converter's operations at most transpose each matrix of a stack."""
    names = [type(operation).__name__ for operation in operations]
    return names == ["Transpose"] and {operations[0].dim0, operations[0].dim1} == {1, 2}


def transposes(operations: Sequence[Any], stored: Sequence[int], wanted: Sequence[int]) -> bool:
    """Whether they do so for a tensor of this shape. With `check_dims`, one that already fits is left alone."""
    fits = tuple(stored) == tuple(wanted)
    return is_transposing(operations) and not (fits and getattr(operations[0], "check_dims", False))
