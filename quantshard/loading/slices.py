"""Decides which of transformers 5's conversions can be replaced by reading a slice, and starts those reads.

That follows from the checkpoint's headers, which all ranks have agreed on.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from quantshard import core
from quantshard.loading import expert_keys

Index = Mapping[str, core.StoredTensor]
Started = tuple[nn.Parameter | None, int]
"""The parameter, or None if it cannot be sliced, and how many pieces must arrive before it is complete."""


class Slices:
    def __init__(self, reader: core.Reader, weights: core.Format, index: Index, quantizer: Any) -> None:
        self.reader, self._weights, self._index = reader, weights, index
        self._unpacking = [list(map(type, each.operations)) for each in quantizer.get_weight_conversions()]
        self._started: dict[tuple[core.StoredTensor, torch.dtype, int], Started] = {}

    def read_ahead(self, model: nn.Module) -> dict[str, Started]:
        """Start on the tensors that seem to need no renaming, and return those that can be sliced, by key."""
        started = {}
        for path, module in model.named_modules():
            for name, empty in module.named_parameters(recurse=False):
                if source := self._index.get(key := f"{path}.{name}"):
                    started[key] = self._start(source, empty.dtype, module, empty)
        return {key: each for key, each in started.items() if each[0] is not None}

    def replace(self, conversion: Any, module: nn.Module, name: str) -> Started:
        empty, unread = module._parameters.get(name), conversion.collected_tensors
        tensors = [tensor for group in unread.values() for tensor in group]
        if empty is None or not all(getattr(tensor, "key", None) in self._index for tensor in tensors):
            return None, 0
        stored = {pattern: [self._index[tensor.key] for tensor in group] for pattern, group in unread.items()}
        operations = getattr(conversion, "operations", [])
        unpacks = list(map(type, operations)) in self._unpacking
        if unpacks and len(tensors) > 1 and "weight" in stored:
            parts = {pattern: group[0] for pattern, group in stored.items()}
            parameter = self._weights.read(core.Request(self.reader, module, empty, parts, parts["weight"].dtype))
            return parameter, self.reader.pipeline.submitted

        source: core.StoredTensor | None = None
        if (unpacks or not operations) and len(tensors) == 1:
            source = self._index[tensors[0].key]
        elif expert_keys.is_fusing(operations, len(stored)):
            source = core.fuse_experts([stored[key] for key in conversion.source_patterns if key in stored])
        elif expert_keys.is_transposing(operations) and len(tensors) == 1 and empty.ndim == 3:
            source = self._index[tensors[0].key]
            is_flipped = len(source.shape) == 3 and expert_keys.flips(operations[0], source.shape, empty.shape)
            source = source.transposed() if is_flipped else source
        return self._start(source, tensors[0].dtype or source.dtype, module, empty) if source else (None, 0)

    def finish(self) -> None:
        self._started.clear()
        self.reader.finish()

    def _start(self, source: core.StoredTensor, dtype: torch.dtype, module: nn.Module, empty: nn.Parameter) -> Started:
        if (key := (source, dtype, id(empty))) not in self._started:
            parameter = self._read(core.Request(self.reader, module, empty, {"weight": source}, dtype))
            self._started[key] = parameter, self.reader.pipeline.submitted
        return self._started[key]

    def _read(self, request: core.Request) -> nn.Parameter | None:
        source, dtype = request.stored["weight"], request.dtype
        if source.shape != request.empty.shape or not source.numel:
            return None
        if type(request.empty) is nn.Parameter:
            return core.new_sharded(self.reader.copy(source, dtype), requires_grad=dtype.is_floating_point)
        is_transposed = getattr(request.layer, "source_cls", nn.Linear) is not nn.Linear
        return self._weights.read(request) if self._weights.owns(request.empty) and not is_transposed else None
