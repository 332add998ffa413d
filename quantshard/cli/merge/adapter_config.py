"""What an adapter's settings say about one module or parameter, by peft's rules."""

import math
import re
from typing import Any

from packaging.version import Version

from quantshard.cli.merge.patterns import Patterns, endings, parents

_LISTS_OF_NAMES = ("target_modules", "exclude_modules", "target_parameters", "modules_to_save")


class AdapterConfig:
    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        self._ranks = Patterns(fields.get("rank_pattern") or {}, fields.get("r", 8))
        self._alphas = Patterns(fields.get("alpha_pattern") or {}, fields.get("lora_alpha", 8))
        self._names = {setting: set(fields.get(setting) or ()) for setting in _LISTS_OF_NAMES}

    def get(self, setting: str) -> Any:
        return self._fields.get(setting)

    def rank(self, path: str) -> int:
        return int(self._ranks.value_for(path))

    def scaling(self, path: str) -> float:
        alpha, rank = self._alphas.value_for(path), self.rank(path)
        return alpha / (math.sqrt(rank) if self.get("use_rslora") else rank)

    def _lists(self, setting: str, path: str) -> bool:
        """Whether the setting names this path. A string is a regular expression, and a list has ends of paths."""
        if isinstance(pattern := self.get(setting), str):
            return bool(re.fullmatch(pattern, path))
        return not self._names[setting].isdisjoint(endings(path))

    def targets_parameter(self, key: str) -> bool:
        return self._lists("target_parameters", key)

    def targets_module(self, path: str) -> bool:
        """Whether peft puts a LoRA on this module."""
        if not self._lists("target_modules", path) or self._lists("exclude_modules", path):
            return False
        is_named_in_full = isinstance(self.get("target_modules"), str) or path in self._names["target_modules"]
        return is_named_in_full or self._transforms_layer_of(path)

    def _transforms_layer_of(self, path: str) -> bool:
        if (layers := self.get("layers_to_transform")) in (None, []):
            return True
        names = self.get("layers_pattern") or r"[^.]*"
        for name in [names] if isinstance(names, str) else names:
            # In a path with two numbers, such as an expert's, releases of peft differ on which is the layer's.
            if numbers := [int(each["number"]) for each in re.finditer(rf"\.{name}\.(?P<number>\d+)(?=\.)", path)]:
                return set(numbers) <= set(layers if isinstance(layers, list) else [layers])
        return False

    def lists_module_of(self, key: str) -> bool:
        """Whether `modules_to_save` names a module that has this parameter."""
        return any(self._lists("modules_to_save", path) for path in parents(key))

    def saves_module_of(self, key: str) -> bool:
        """Whether peft trained a copy of a module that has this parameter. It also takes `head` for `lm_head`."""
        return any(f"{name}." in key for name in self._names["modules_to_save"])

    def token_indices(self, path: str) -> list[int] | None:
        indices = self.get("trainable_token_indices") or self.get("token_indices")
        if isinstance(indices, dict):
            return next((each for name, each in indices.items() if path.endswith(name)), None)
        return indices

    def reads_stack_inputs_first(self, is_transposed: bool) -> bool:
        """`is_transposed` is that attribute of the experts. peft has changed its mind twice about what it means."""
        release = Version((self.get("peft_version") or "0").partition("@")[0]).release
        return True if release < (0, 19) else not is_transposed if release == (0, 19, 0) else is_transposed
