"""Applies an adapter's changes to a base's tensors, tied and resized ones included, without reading any."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from quantshard.cli.merge import layouts, lazy, target, tying, values
from quantshard.cli.merge.adapter_config import AdapterConfig
from quantshard.cli.merge.layouts import Values
from quantshard.cli.merge.lazy import Value
from quantshard.cli.merge.shards import Entry
from quantshard.errors import CommandError


class Combination:
    def __init__(self, model: target.Adapted, config: AdapterConfig, tensors: Mapping[str, Value], dtype: torch.dtype):
        self._model, self._config, self._empty = model, config, model.names.empty
        self._layouts = list(layouts.find(model.names, tensors))
        self._base = {key: value for layout in self._layouts for key, value in layout.parameters.items()}
        self._in_float32 = [
            *(getattr(model.names.model, "_keep_in_fp32_modules_strict", None) or ()),
            *(model.names.model._keep_in_fp32_modules or () if dtype == torch.float16 else ()),
        ]
        self._changed: Values = {}
        self._untied: list[tying.Groups] = []
        self.missing: list[str] = []
        """The parameters that neither the base nor the adapter has."""
        self._check_base()
        tied = defaultdict(list)
        for key, parameter in self._empty.items():
            tied[id(parameter)].append(key)
        for keys in tied.values():
            self._combine_tied(keys)
        if self._untied:
            tying.untie(model, self._untied)
            for keys in tied.values():  # The config's flag unties them all.
                found = [self._changed.get(key, self._base.get(key)) for key in keys]
                if (value := next((each for each in found if each is not None), None)) is not None:
                    self._changed |= {key: value for key, own in zip(keys, found, strict=True) if own is None}

    def entries(self, casts_all: bool) -> dict[str, Entry]:
        """What is not changed keeps its stored dtype, unless `casts_all`."""
        new = self._changed.keys() - self._base.keys()
        result = dict[str, Entry]()
        for layout in [*self._layouts, *(layouts.plain(key, key, self._changed[key]) for key in sorted(new))]:
            if not layout.parameters and self._model.has_new_head:
                continue
            is_changed = not self._changed.keys().isdisjoint(layout.parameters)
            current = {key: self._changed.get(key, value) for key, value in layout.parameters.items()}
            dtype = self._dtype(next(iter(current))) if current and (is_changed or casts_all) else None
            is_buffer = any(not isinstance(self._empty[key], nn.Parameter) for key in current)
            for key, value in (layout.store(current) if is_changed else layout.stored).items():
                is_computed = is_changed or isinstance(value, lazy.Lazy) or dtype not in (None, value.dtype)
                result[key] = Entry(value, dtype or value.dtype, is_computed and not is_buffer)
        return result

    def _dtype(self, key: str) -> torch.dtype:
        """The one that transformers would load it in."""
        is_kept = any(re.search(pattern.replace("*", ".*"), key) for pattern in self._in_float32)
        return torch.float32 if is_kept and self._empty[key].is_floating_point() else self._empty[key].dtype

    def _check_base(self) -> None:
        others = {key: value for each in self._layouts if not each.parameters for key, value in each.stored.items()}
        values.check_decoded(self._model.names, self._base, others)
        for key, value in self._base.items():
            if key not in self._model.saved and tuple(value.shape) != (shape := self._model.shapes_before[key]):
                raise CommandError(
                    f"the base's {key} has shape {tuple(value.shape)}, but its config says {tuple(shape)}"
                )

    def _combine_tied(self, keys: list[str]) -> None:
        model = self._model
        if not any(key in model.saved or key in model.edits.by_key or self._is_resized(key) for key in keys):
            if self._base.keys().isdisjoint(keys) and isinstance(self._empty[keys[0]], nn.Parameter):
                self.missing.append(keys[0])
            return
        groups = tying.groups_of(model, self._config, self._base, keys)
        for group in groups:
            value = self._combine(group, keys)
            # Untied, each key needs a tensor of its own.
            stored = group if len(groups) > 1 else [key for key in group if key in self._base] or group[:1]
            self._changed |= dict.fromkeys(stored, value)
        if len(groups) > 1:
            self._untied.append(groups)

    def _combine(self, group: list[str], tied: list[str]) -> Value:
        model = self._model
        saved = [model.saved[key] for key in group if key in model.saved]
        saved += [model.originals[key] for key in tied if key in model.originals]
        if self._is_resized(group[0]):  # peft saves the frozen weight under only one of its tied keys.
            saved += [model.saved[key] for key in tied if key in model.saved and not self._config.saves_module_of(key)]
        value: Value = saved[0] if saved else self._from_base(group, tied)
        # peft would add a shared LoRA twice, which is not the model that was trained.
        for key in group[:1] if tying.share_one_lora(model, group) else group:
            for edit in model.edits.by_key.get(key, ()):
                value = edit(value, self._dtype(key))
        return value

    def _is_resized(self, key: str) -> bool:
        return self._empty[key].shape != self._model.shapes_before[key]

    def _from_base(self, group: list[str], tied: list[str]) -> Value:
        if (key := next((each for each in (*group, *tied) if each in self._base), None)) is None:
            if isinstance(self._empty[group[0]], nn.Parameter):
                raise CommandError(f"the adapter needs {group[0]}, which the base does not have")
            return torch.zeros(self._empty[group[0]].shape, dtype=self._empty[group[0]].dtype)
        trained = {index for each in group for index in self._model.edits.tokens.get(each, ())}
        return _resized(key, self._base[key], self._empty[key], trained) if self._is_resized(key) else self._base[key]


def _resized(key: str, value: Value, wanted: torch.Tensor, trained: set[int]) -> Value:
    """New rows were random in training, so each must be a trained token. A buffer's are zeros."""
    if not isinstance(wanted, nn.Parameter):
        return nn.functional.pad(lazy.whole(value), _padding(value.shape, wanted.shape))
    rows = wanted.shape[0]
    if wanted.shape[1:] != tuple(value.shape[1:]) or not all(row in trained for row in range(value.shape[0], rows)):
        raise CommandError(
            f"the adapter was trained with {rows} rows of {key}, but the base has {value.shape[0]}, and the new ones "
            "were not saved. Save it with save_embedding_layers=True, or with that layer in modules_to_save."
        )
    if len(value.shape) == 1:
        return lazy.whole(value)[:rows]
    zeros = torch.zeros((), dtype=value.dtype).expand(rows, value.shape[1])
    return lazy.part(lazy.joined([lazy.of(value), lazy.of(zeros)]), 0, range(rows))


def _padding(shape: Sequence[int], wanted: Sequence[int]) -> list[int]:
    return [each for old, new in zip(reversed(shape), reversed(wanted), strict=True) for each in (0, new - old)]
