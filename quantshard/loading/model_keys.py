"""Where transformers 5 would put a checkpoint's key."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn


class Target(NamedTuple):
    key: str
    converter: Any = None
    """Set if transformers changes the values on the way."""
    source: int = 0
    """Which of the converter's sources the key is."""


class ModelKeys:
    def __init__(self, model: nn.Module, conversions: Sequence[Any]) -> None:
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self.model, self.modules = model, dict(model.named_modules())
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        # A converter that has matched a key is reversed in `save_pretrained`, so copies do the matching.
        self._converters = {copy.deepcopy(each): each for each in conversions if isinstance(each, WeightConverter)}

    @functools.cached_property
    def empty(self) -> dict[str, Any]:
        return self.model.state_dict(keep_vars=True)

    def target(self, key: str) -> Target:
        from transformers.core_model_loading import rename_source_key

        converters, prefix = list(self._converters), self.model.base_model_prefix
        renamed, pattern = rename_source_key(key, self._renamings, converters, prefix, self.empty)
        if pattern is None or (renamed not in self.empty and key in self.empty):
            return Target(key if renamed not in self.empty and key in self.empty else renamed)
        converter = next(each for each in converters if pattern in each.source_patterns)
        return Target(renamed, self._converters[converter], converter.source_patterns.index(pattern))

    def renamed(self, key: str) -> str:
        """Before any converter."""
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(key, self._renamings, [])[0]

    def module_path(self, renamed: str) -> str | None:
        """A checkpoint may be of a model with a head where this one has none, or the reverse."""
        prefix = f"{self.model.base_model_prefix}."
        return next(filter(self.modules.__contains__, (renamed, prefix + renamed, renamed.removeprefix(prefix))), None)

    def keep_converter(self, key: str) -> None:
        """Have `save_pretrained` reverse the conversion of `key`, though transformers will not see that key."""
        self.target(key).converter.rename_source_key(self.renamed(key))
