"""Presents a quantized checkpoint as a 16-bit one, whose tensors are decoded only when they are read."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from quantshard.checkpoint import Stored, is_one_byte, unstack
from quantshard.cli.inputs import model_config, model_folder
from quantshard.cli.merge import lazy
from quantshard.errors import CommandError
from quantshard.formats import Format, Settings, Site, format_for
from quantshard.mapping.key_map import PER_EXPERT, KeyMap
from quantshard.mapping.stored_weights import StoredMatrix, StoredWeight, stored_weights

_ADVICE = "Merge into the 16-bit base."


def pop_quantization_config(base: model_folder.ModelFolder, fields: dict[str, Any]) -> Settings:
    """Remove the quantization config from config.json's `fields`, and return it. It is empty for a 16-bit base."""
    settings = model_config.quantization_config(base, fields, _ADVICE)
    for part in model_config.holders(fields):
        for name in (*model_config.QUANTIZATION_KEYS, "_pre_quantization_dtype", "expert_dtype"):
            part.pop(name, None)
    return settings


def dequantized(key_map: KeyMap, tensors: Stored, settings: Settings, dtype: torch.dtype) -> dict[str, lazy.AnyTensor]:
    """The checkpoint's tensors by key, with one `dtype` tensor in place of each matrix's codes and scales."""
    quant_format: Any = format_for(settings)
    result: dict[str, lazy.AnyTensor] = dict(tensors)
    try:
        for weight in stored_weights(key_map, tensors, quant_format, settings) if settings else ():
            for matrix in weight.matrices:
                if (decoded := _decode(quant_format, settings, weight, matrix, dtype)) is None:
                    unused = (key for suffix, key in matrix.keys.items() if suffix in quant_format.unused)
                    dropped = [key for key in unused if key_map.target(key).key not in key_map.empty]
                else:
                    dropped = [key for key in matrix.keys.values() if key != matrix.key]
                    # Per-expert matrices are (out, in) either way. Others get the orientation that the load expects.
                    fits = weight.projections or weight.transposed == key_map.transposes(matrix.key, decoded.shape)
                    result[matrix.key] = lazy.transpose_if(not fits, decoded)
                for key in dropped:
                    del result[key]
    except (TypeError, LookupError, ArithmeticError) as error:  # For example, from a block size of 0.
        raise CommandError(f"the base's quantization config does not describe its tensors: {error!r}") from error
    return result


def _decode(
    quant_format: Format, settings: Settings, weight: StoredWeight, matrix: StoredMatrix, dtype: torch.dtype
) -> lazy.LazyTensor | None:
    """The values of a matrix or a fused stack, in the stored orientation. None if it is not quantized."""
    if weight.is_stack and not weight.is_per_expert:
        site = weight.site(matrix, settings) if quant_format.is_quantized(matrix.tensors) else None
    else:  # The shape comes from the codes, since the model may lack this layer or convert it.
        codes = matrix.tensors.get("weight")
        count = codes.shape[0] if codes is not None and len(codes.shape) == 3 and is_one_byte(codes) else None
        shape = quant_format.stored_shape({"weight": unstack(codes)[0]} if count else matrix.tensors, settings)
        site = shape and Site(matrix.names, *shape, settings, count)
    if site is None:
        return None
    packing, experts = quant_format.layout(site, matrix.tensors), (site.experts,) if site.experts else ()

    def read(expert: int, outputs: range, inputs: range) -> torch.Tensor:
        views = {
            key: lazy.view(each)[expert if experts and each.shape else ...] for key, each in matrix.tensors.items()
        }
        return quant_format.decode(packing, views, outputs, inputs).to(dtype)

    return lazy.LazyTensor((*experts, *packing.shape), dtype, read)


def has_quantized_dtype(tensor: lazy.AnyTensor) -> bool:
    """Whether it holds integers or 8-bit floats."""
    return is_one_byte(tensor) or not tensor.dtype.is_floating_point


def refuse_leftovers(
    key_map: KeyMap, parameters: Mapping[str, lazy.AnyTensor], unknown: Mapping[str, lazy.AnyTensor]
) -> None:
    """Refuse codes and scales that `dequantized` left as they were.

    `parameters` has the base's tensors by the model's keys, and `unknown` those that the model has no place for.
    This is stricter than the load's `refuse_undecoded`, which passes FP8 without scales, scales without codes, and
    layers that the model lacks. A merge would copy those into a checkpoint whose config says that it is unquantized.
    """
    problem = f"and its config does not say how to decode it. {_ADVICE}"
    for key, tensor in parameters.items():
        wanted = key_map.empty[key]
        if isinstance(wanted, torch.nn.Parameter) and wanted.is_floating_point() and has_quantized_dtype(tensor):
            raise CommandError(f"the base's {key} is {tensor.dtype}, {problem}")
    for key, tensor in unknown.items():
        if _is_codes_or_scales(key_map, key, tensor):
            raise CommandError(f"the base's {key} is of a quantized layer, {problem}")


def _is_codes_or_scales(key_map: KeyMap, key: str, tensor: lazy.AnyTensor) -> bool:
    """False for other tensors that a model does not know, such as an old checkpoint's masks and position ids."""
    path, _, name = key.rpartition(".")
    if has_quantized_dtype(tensor) and (tensor.dtype.is_floating_point or re.search("weight|packed|blocks$", name)):
        return True
    return bool(re.search("scale|zero|absmax|quant|SCB|g_idx", name)) and (
        ".weight." in key
        or name.startswith(("weight", "gate_up_proj", "down_proj"))
        or bool(PER_EXPERT.fullmatch(key))
        or getattr(key_map.empty.get(key_map.target(f"{path}.weight").key), "ndim", 0) == 2
    )
