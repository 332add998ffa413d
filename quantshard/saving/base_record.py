"""The base record: a file beside a saved adapter that says what it was trained on. docs/saving.md has its fields."""

import json
import os
import re
import uuid
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantshard.checkpoint import Stored
from quantshard.checkpoint.fingerprint import fingerprint
from quantshard.engines import edits
from quantshard.formats import format_for
from quantshard.nn import key_prefix, quantized_weights

FILE = "base_record.json"
VERSION = 1
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_LOADED = "_loaded_from"
"""The attribute with the facts of a load. It is a plain dict, since a pickle must open without quantshard."""
_REWRITING = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module)(?=\.)")


def note_load(model: nn.Module, tensors: Stored) -> None:
    """Remember the checkpoint's `tensors` that a model is loaded from."""
    facts = {"fingerprint": fingerprint(tensors)}
    for module in _models_in(model):  # An adapter may wrap only a part, such as the language model.
        vars(module)[_LOADED] = facts


def note_quantization(model: nn.Module, quantizer: Any) -> None:
    """Remember what the quantizer has done, at the end of the same load."""
    vars(model).get(_LOADED, {}).update(_quantization_facts(model, quantizer))


def forget_fingerprint(model: nn.Module) -> None:
    """Note that a model no longer has its checkpoint's values."""
    for module in _models_in(model):
        vars(module).get(_LOADED, {}).update(fingerprint={})


def sampled_keys(model: nn.Module) -> list[str]:
    """Some of the keys of the checkpoint that the model was loaded from, with at least one of each kind."""
    return list(vars(model).get(_LOADED, {}).get("fingerprint", ()))


def format_name(settings: Any) -> str | None:
    """The name of the format that a quantization config asks for, or its `quant_method` if that is not ours."""
    if not settings:
        return None
    method = settings.get("quant_method")
    return found.name if (found := format_for(settings)) else str(getattr(method, "value", method))


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while data := file.read(2**24):
            checksum = zlib.crc32(data, checksum)
    return checksum


def write(model: nn.Module, weights: Path, is_for_loaded_base: bool) -> None:
    """Write the record for the adapter of `model` that has just been saved in the file `weights`."""
    if (base := next(iter(_models_in(model)), None)) is None:
        return
    record: dict[str, Any] = {"version": VERSION, "adapter_crc32": file_checksum(weights)}
    record |= {"stored_format": None, "fingerprint": {}}
    if is_for_loaded_base:  # If the patches were off at the load, only its quantizer can tell.
        record |= vars(base).get(_LOADED) or _quantization_facts(base, getattr(base, "hf_quantizer", None))
        if edited := _edited_keys(base, model):
            record["edited"] = edited
    labels = {str(number): str(name) for number, name in (getattr(base.config, "id2label", None) or {}).items()}
    if any(name != f"LABEL_{number}" for number, name in labels.items()):
        record["id2label"] = labels

    unfinished = weights.with_name(f".{uuid.uuid4().hex}")  # Several ranks may write the same folder.
    try:
        unfinished.write_text(json.dumps(record, indent=1) + "\n")
        os.replace(unfinished, weights.with_name(FILE))
    finally:
        unfinished.unlink(missing_ok=True)


def _edited_keys(base: nn.Module, model: Any) -> list[str]:
    """The weights that the script has changed in memory. PiSSA and its like change them by design."""
    initialisations = (getattr(each, "init_lora_weights", True) for each in getattr(model, "peft_config", {}).values())
    if any(isinstance(each, str) and each.lower().startswith(_REWRITING) for each in initialisations):
        return []
    keys = (_PEFT_WRAPPERS.sub("", key_prefix(path) + name) for path, name in edits.marked(base))
    return [key for key in keys if ".modules_to_save." not in key]


def _models_in(model: nn.Module) -> list[Any]:
    """transformers' models among the modules, the outermost first."""
    return [each for each in model.modules() if any(of.__name__ == "PreTrainedModel" for of in type(each).__mro__)]


def _quantization_facts(model: Any, quantizer: Any) -> dict[str, Any]:
    """The record's `stored_format` and `quantization`."""
    if quantizer is None:
        return {}
    settings, is_stored = vars(quantizer.quantization_config), quantizer.pre_quantized
    facts: dict[str, Any] = {"stored_format": format_name(settings) if is_stored else None}
    # Of a stored bitsandbytes checkpoint, the load may still quantize the experts.
    if getattr(format_for(settings), "has_own_layers", False) or not (is_stored or settings.get("dequantize")):
        as_json = json.dumps(quantizer.quantization_config.to_dict(), default=str, skipkeys=True)
        facts["quantization"] = _quantization(model, json.loads(as_json))
    return facts


def _quantization(model: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """What it takes to quantize the 16-bit checkpoint as the load did."""
    weights = quantized_weights(model)
    # Without an engine, transformers builds EETQ's layers itself.
    keys = [f"{key_prefix(path)}weight" for path, each in model.named_modules() if type(each).__name__ == "EetqLinear"]
    keys = [_PEFT_WRAPPERS.sub("", key) for key in (*keys, *(weight.key for weight in weights))]
    dtype = getattr(model.config, "dtype", None) or getattr(model.config, "torch_dtype", None) or torch.float16
    if state := next(filter(None, (getattr(weight.decoder, "state", None) for weight in weights)), None):
        dtype, settings = state.dtype, settings | {"blocksize": state.blocksize}
    return {
        "config": settings,
        "dtype": str(dtype).removeprefix("torch."),
        "weights": [key for key in keys if ".modules_to_save." not in key],
    }
