"""Replaces transformers 5's loading of a tensor with reading this rank's slice, where no conversion prevents it.

That follows from the checkpoint's headers alone, so all ranks decide alike.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from quantshard.checkpoint import Reader, Request, StoredTensor, fuse_experts
from quantshard.distributed import Placement, new_sharded_parameter
from quantshard.formats import Format
from quantshard.mapping.key_map import is_fusing, is_transposing, transposes

Index = Mapping[str, StoredTensor]
Place = Callable[[nn.Module, str], Placement]
Started = tuple[nn.Parameter | None, int]
"""The sharded parameter, or None if it cannot be sliced, and how many pieces must arrive before it is complete."""


class Slices:
    """Starts the reads for one load, each only once."""

    def __init__(self, reader: Reader, place: Place, quant_format: Format, index: Index, quantizer: Any) -> None:
        self.reader, self._place, self._format, self._index = reader, place, quant_format, index
        self._unpacking = [list(map(type, each.operations)) for each in quantizer.get_weight_conversions()]
        self._started: dict[tuple[StoredTensor, torch.dtype, int], Started] = {}

    def read_ahead(self, model: nn.Module) -> dict[str, Started]:
        """Start to read the tensors whose keys the model has as they are. Returns those that can be sliced, by key."""
        started = {}
        for path, module in model.named_modules():
            for name, empty in module.named_parameters(recurse=False):
                if source := self._index.get(key := f"{path}.{name}"):
                    started[key] = self._start(source, empty.dtype, module, name)
        return {key: each for key, each in started.items() if each[0] is not None}

    def replace(self, conversion: Any, module: nn.Module, name: str) -> Started:
        """Start to read what transformers' `conversion` would make for the parameter `name` of `module`."""
        empty, unread = module._parameters.get(name), conversion.collected_tensors
        tensors = [tensor for group in unread.values() for tensor in group]
        if empty is None or not all(getattr(tensor, "key", None) in self._index for tensor in tensors):
            return None, 0
        stored = {pattern: [self._index[tensor.key] for tensor in group] for pattern, group in unread.items()}
        operations = getattr(conversion, "operations", [])
        unpacks = list(map(type, operations)) in self._unpacking
        if unpacks and len(tensors) > 1 and "weight" in stored:
            parts = {pattern: group[0] for pattern, group in stored.items()}
            parameter = self._format.read(
                Request(self.reader, self._place(module, name), module, empty, parts, parts["weight"].dtype)
            )
            return parameter, self.reader.pipeline.submitted

        source: StoredTensor | None = None
        if (unpacks or not operations) and len(tensors) == 1:
            source = self._index[tensors[0].key]
        elif is_fusing(operations, len(stored)):
            source = fuse_experts([stored[key] for key in conversion.source_patterns if key in stored])
        elif is_transposing(operations) and len(tensors) == 1 and empty.ndim == 3:
            source = self._index[tensors[0].key]
            if len(source.shape) == 3 and transposes(operations, source.shape, empty.shape):
                source = source.transposed()
        return self._start(source, tensors[0].dtype or source.dtype, module, name) if source else (None, 0)

    def finish(self) -> None:
        self._started.clear()
        self.reader.finish()

    def _start(self, source: StoredTensor, dtype: torch.dtype, module: nn.Module, name: str) -> Started:
        empty = module._parameters[name]
        if (key := (source, dtype, id(empty))) not in self._started:
            parameter = self._read(
                Request(self.reader, self._place(module, name), module, empty, {"weight": source}, dtype)
            )
            self._started[key] = parameter, self.reader.pipeline.submitted
        return self._started[key]

    def _read(self, request: Request) -> nn.Parameter | None:
        source, dtype = request.stored["weight"], request.dtype
        if source.shape != request.empty.shape or not source.numel:
            return None
        if type(request.empty) is nn.Parameter:
            return new_sharded_parameter(
                self.reader.copy(source, dtype, request.placement), requires_grad=dtype.is_floating_point
            )
        is_transposed = getattr(request.layer, "source_cls", nn.Linear) is not nn.Linear
        return self._format.read(request) if self._format.owns(request.empty) and not is_transposed else None
