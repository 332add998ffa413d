"""Edits the fields of config.json that say how the weights are stored: their dtype and their quantization."""

from typing import Any

import torch

from quantshard.checkpoint import Stored
from quantshard.cli.inputs import model_config
from quantshard.cli.merge.result import Result
from quantshard.formats import FLOATS

Fields = dict[str, Any]

QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json")
"""Where ModelOpt, GPTQ's and AWQ's tools and AutoRound keep their settings. Servers read these too."""
_QUANTIZATION_FIELDS = (*model_config.QUANTIZATION_KEYS, "_pre_quantization_dtype", "expert_dtype")
_DTYPE_FIELDS = ("dtype", "torch_dtype")
_DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in FLOATS}


def pop_quantization(fields: Fields) -> list[Fields]:
    """Remove what `fields` say about quantization. Returns that, for each part of the config."""
    return [
        {name: part.pop(name) for name in _QUANTIZATION_FIELDS if name in part}
        for part in model_config.holders(fields)
    ]


def set_quantization(fields: Fields, of_base: list[Fields], result: Result) -> None:
    """Describe the `result` in `fields`. `of_base` is what `pop_quantization` returned."""
    if (settings := result.quantization_config) is not None:
        fields["quantization_config"] = {name: value for name, value in settings.items() if name != "expert_dtype"}
        fields |= {name: value for name, value in settings.items() if name == "expert_dtype"}
    elif result.format_name:
        for part, own in zip(model_config.holders(fields), of_base, strict=True):
            part |= own
            for name in filter(own.get, model_config.QUANTIZATION_KEYS):
                part[name] = {**own[name], **result.skipped}


def set_dtype(fields: Fields, requested: str | None, stored: Stored, is_quantized: bool) -> torch.dtype:
    """Choose the output's dtype, and write it into config.json's `fields`.

    Unless one is `requested`, it is what transformers' `dtype="auto"` gives, but always 16 bits for a quantized base.
    """
    in_config = (part.get(field) for part in model_config.holders(fields) for field in _DTYPE_FIELDS)
    in_files = (_DTYPE_NAMES.get(tensor.dtype) for tensor in stored.values() if len(tensor.shape) > 1)
    name = next(str(each) for each in (requested, *in_config, *in_files, "bfloat16") if each in _DTYPE_NAMES.values())
    name = "bfloat16" if is_quantized and not requested and name != "float16" else name
    for part in [fields, *(value for value in fields.values() if isinstance(value, dict))]:
        part.update({field: name for field in _DTYPE_FIELDS if field in part})
    if fields.keys().isdisjoint(_DTYPE_FIELDS):
        fields["torch_dtype"] = name  # Every release of transformers reads this name.
    return getattr(torch, name)
