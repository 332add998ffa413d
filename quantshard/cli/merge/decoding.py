"""Turns a quantized checkpoint's tensors into those of a 16-bit one. Nothing is decoded until it is written."""

from typing import Any

import torch
from torch import Tensor

from quantshard.checkpoint import Stored
from quantshard.cli.merge import lazy
from quantshard.errors import CommandError
from quantshard.formats import Format, Settings, Site, format_for
from quantshard.mapping.key_map import KeyMap
from quantshard.mapping.stored_weights import StoredMatrix, StoredWeight, stored_weights


def decoded(key_map: KeyMap, tensors: Stored, settings: Settings, dtype: torch.dtype) -> dict[str, lazy.Value]:
    """The tensors by key, with each quantized matrix's replaced by the one that a 16-bit checkpoint would have."""
    quant_format: Any = format_for(settings)
    result: dict[str, lazy.Value] = dict(tensors)
    try:
        for weight in stored_weights(key_map, tensors, quant_format):
            for matrix in weight.matrices:
                if (value := _decoded(quant_format, settings, weight, matrix, dtype)) is None:
                    unused = (key for suffix, key in matrix.keys.items() if suffix in quant_format.unused)
                    dropped = [key for key in unused if key_map.target(key).key not in key_map.empty]
                else:
                    dropped = [key for key in matrix.keys.values() if key != matrix.key]
                    # Per-expert matrices are (out, in) either way. Others get the orientation that the load expects.
                    fits = weight.projections or weight.transposed == key_map.transposes(matrix.key, value.shape)
                    result[matrix.key] = value if fits else lazy.flipped(value)
                for key in dropped:
                    del result[key]
    except (TypeError, LookupError, ArithmeticError) as error:  # As for a block size of 0.
        raise CommandError(f"the base's quantization config does not describe its tensors: {error!r}") from error
    return result


def _decoded(
    quant_format: Format, settings: Settings, weight: StoredWeight, matrix: StoredMatrix, dtype: torch.dtype
) -> lazy.Lazy | None:
    """None unless it is quantized. A layer that the model lacks, or converts, has the shape that its codes imply."""
    if weight.is_stack and not weight.projections:
        site = weight.site(matrix, settings) if quant_format.is_quantized(matrix.tensors) else None
    else:
        shape = quant_format.stored_shape(matrix.tensors, settings)
        site = shape and Site(matrix.names, *shape, settings)
    if site is None:
        return None
    packing, leading = quant_format.layout(site, matrix.tensors), (site.experts,) if site.experts else ()

    def read(expert: int, outputs: range, inputs: range) -> Tensor:
        own = {key: lazy.view(each)[expert if leading and each.shape else ...] for key, each in matrix.tensors.items()}
        return quant_format.decode(packing, own, outputs, inputs).to(dtype)

    return lazy.Lazy((*leading, *packing.shape), dtype, read)
