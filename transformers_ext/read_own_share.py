"""Read and quantize only the blocks that cover this rank's share.

Whether a tensor can be sliced follows from the checkpoint's headers, which all ranks have agreed on.
Any other tensor is left to transformers, and cut once it is loaded.
"""

import sys
from typing import Any

import torch

from quantshard.patch import Hook, Original, Patch
from quantshard.sharding import packed
from quantshard.sharding.checkpoint import StoredTensor, fuse_experts
from quantshard.sharding.deferred import new_deferred
from quantshard.sharding.slices import SliceReader, params_4bit, params_8bit
from transformers_ext._load import Load, sharded_load
from transformers_ext._loader_v5 import CONVERTERS, UnreadTensor

_DESERIALIZERS = (["Bnb4bitDeserialize"], ["Bnb8bitDeserialize"])
_PIECES_AHEAD = 16
_SWITCH_SECONDS = 0.0002


class _CheckpointSlices(SliceReader):
    def __init__(self, load: Load) -> None:
        assert load.sharder is not None
        super().__init__(load.sharder.group)
        load.cleanup.callback(self.close)
        self.index = load.stored
        self._started: dict[tuple[StoredTensor, torch.dtype, int], tuple[Any, int]] = {}

    def start(self, source: StoredTensor, dtype: torch.dtype, module: Any, template: Any) -> tuple[Any, int]:
        """The parameter, or None if it cannot be sliced, and how many pieces must arrive before it is complete."""
        request = source, dtype, id(template)
        if request not in self._started:
            self._started[request] = self._read(source, dtype, module, template), self.pipeline.submitted
        return self._started[request]

    def _read(self, source: StoredTensor, dtype: torch.dtype, module: Any, template: Any) -> Any:
        if source.shape != template.shape or not source.numel:
            return None
        kind = type(template).__name__
        if kind not in ("Params4bit", "Int8Params"):
            return new_deferred(self.copy(source, dtype), requires_grad=dtype.is_floating_point)
        transposed = getattr(module, "source_cls", torch.nn.Linear) is not torch.nn.Linear
        if transposed or not source.dtype.is_floating_point:
            return None
        if kind == "Int8Params":
            return None if template.has_fp16_weights else self.quantize_8bit(source, dtype)
        fills_whole_words = (source.numel + 1) // 2 % template.quant_storage.itemsize == 0
        return self.quantize_4bit(source, dtype, template) if fills_whole_words else None

    def finish(self) -> None:
        self._started.clear()
        super().finish()


def _read_ahead(original: Original, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Start on the tensors that seem to need no renaming, while transformers works out which do."""
    load = sharded_load()
    if load and not load.slices and load.files and all(path.endswith(".safetensors") for path in load.files):
        load.slices = _CheckpointSlices(load)
        # By default a reader waits 5 ms for the interpreter, after each of the many calls that release it.
        load.cleanup.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
        for path, module in model.named_modules():
            for name, template in module.named_parameters(recurse=False):
                if source := load.slices.index.get(f"{path}.{name}"):
                    load.slices.start(source, template.dtype, module, template)
    return original(model, *args, **kwargs)


def _convert(original: Original, transform: Any, layer_name: str, *args: Any, **kwargs: Any) -> Any:
    load = sharded_load()
    if load and load.slices:
        path, _, name = layer_name.rpartition(".")
        module = kwargs["model"].get_submodule(path)
        parameter, pieces = _read_slice(load.slices, transform, module, name)
        if parameter is not None:
            load.slices.pipeline.wait_for(pieces - _PIECES_AHEAD)  # Keeps the progress bar true.
            load.keep_share(module, layer_name, parameter)
            setattr(module, name, parameter)
            kwargs["loading_info"].missing_keys.discard(layer_name)
            return {}
    return original(transform, layer_name, *args, **kwargs)


def _read_slice(reader: _CheckpointSlices, transform: Any, module: Any, name: str) -> tuple[Any, int]:
    template = module._parameters.get(name)
    unread: dict[str, list[UnreadTensor]] = transform.collected_tensors
    tensors = [tensor for group in unread.values() for tensor in group]
    if template is None or not all(getattr(tensor, "key", None) in reader.index for tensor in tensors):
        return None, 0
    stored = {pattern: [reader.index[str(tensor.key)] for tensor in group] for pattern, group in unread.items()}
    operations = getattr(transform, "operations", [])
    deserializes = [type(operation).__name__ for operation in operations] in _DESERIALIZERS
    if deserializes and len(tensors) > 1:
        return _read_prequantized(reader, unread, stored, module), reader.pipeline.submitted

    source: StoredTensor | None = None
    if (deserializes or not operations) and len(tensors) == 1:
        source = reader.index[str(tensors[0].key)]
    elif _fuses_experts(operations, len(stored)):
        source = fuse_experts([stored[pattern] for pattern in transform.source_patterns if pattern in stored])
    return reader.start(source, tensors[0].dtype or source.dtype, module, template) if source else (None, 0)


def _fuses_experts(operations: list[Any], projections: int) -> bool:
    steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in operations]
    return steps == [("MergeModulelist", 0), ("Concatenate", 1)][: min(projections, 2)]


def _read_prequantized(
    reader: SliceReader, unread: dict[str, list[UnreadTensor]], stored: dict[str, list[StoredTensor]], module: Any
) -> torch.nn.Parameter | None:
    from bitsandbytes.functional import QuantState

    if "weight" not in stored or not stored.keys() & {"SCB", "weight.absmax"}:
        return None
    weight = reader.copy(stored["weight"][0], stored["weight"][0].dtype)
    if "SCB" in stored:
        return params_8bit(weight, unread["SCB"][0]())
    absmax = stored["weight.absmax"][0]
    tables = {key: group[0]() for key, group in unread.items() if key not in ("weight", "weight.absmax")}
    state = QuantState.from_dict({**tables, "absmax": torch.empty(0)}, weight.group.device)
    state.absmax = new_deferred(reader.copy(absmax, absmax.dtype, packed.scale_row(absmax.dtype)))
    return params_4bit(weight, state, state.nested, module)


PATCH = Patch(
    id="read_own_share",
    library="transformers",
    symptom="Every rank reads and quantizes the whole checkpoint",
    links=("huggingface/transformers#30770", "huggingface/transformers#30663"),
    needs=("transformers>=5", "bitsandbytes"),
    extends=("zero3_partition_on_load", "fsdp_shard_on_load", "quantize_experts"),
    landed="transformers.integrations.sharded_loading:ShardReader",
    hooks=(
        Hook("transformers.modeling_utils:get_model_conversion_mapping", _read_ahead, ("model",)),
        *(Hook(target, _convert, ("layer_name", "model", "loading_info")) for target in CONVERTERS),
    ),
)
