"""Presents a quantized checkpoint as a 16-bit one, whose tensors are decoded only when they are read."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from quantshard.checkpoint import Stored, is_one_byte, unstack
from quantshard.cli.merge import device, lazy
from quantshard.errors import CommandError
from quantshard.formats import Format, Packing, Settings, Site, format_for
from quantshard.formats.recoder import Recoder
from quantshard.mapping.key_map import PER_EXPERT, KeyMap
from quantshard.mapping.stored_weights import StoredMatrix, StoredWeight, stored_weights

ADVICE = "Merge into the 16-bit base."
_last_views = lazy.LastResult()


class QuantizedMatrix(NamedTuple):
    """A matrix, or a fused stack of `experts`, as the checkpoint has it."""

    stored: StoredMatrix
    packing: Packing
    experts: int | None
    transposed: bool = False
    """Whether its 16-bit tensor is the transpose of what the format decodes."""

    def has_slices(self, suffix: str) -> bool:
        """Whether this tensor has a slice for each expert."""
        return self.stored.tensors[suffix].shape[:1] == (self.experts,)

    def _views(self, expert: int) -> dict[str, torch.Tensor]:
        """A thread keeps only its last matrix mapped, since the pages that it has read count as resident."""

        def mapped() -> dict[str, torch.Tensor]:
            views = {suffix: lazy.new_view(each) for suffix, each in self.stored.tensors.items()}
            return {suffix: each[expert] if self.has_slices(suffix) else each for suffix, each in views.items()}

        return _last_views.get(self, expert, mapped)

    def recoder(self, expert: int) -> Recoder:
        return self.packing.format.recoder(self.packing, self._views(expert))

    def values(self, dtype: torch.dtype) -> lazy.LazyTensor:
        """What the format decodes."""

        def read(expert: int, outputs: range, inputs: range) -> torch.Tensor:
            arguments = self.packing, self._views(expert), outputs, inputs, device.current.get()
            return self.packing.format.decode(*arguments).to(dtype)

        shape = (self.experts, *self.packing.shape) if self.experts else self.packing.shape
        return lazy.LazyTensor(shape, dtype, lazy.remembering(self, read))


class Decoded:
    """A checkpoint with one `dtype` tensor in place of each matrix's codes and scales.

    Attributes:
        tensors: The result, by key.
        matrices: What each of the decoded `tensors` comes from.
        unused: The tensors that were dropped since only a quantized model has use for them, such as a cache's scales.
    """

    def __init__(self, key_map: KeyMap, stored: Stored, settings: Settings, dtype: torch.dtype) -> None:
        self.tensors: dict[str, lazy.AnyTensor] = dict(stored)
        self.matrices: dict[object, QuantizedMatrix] = {}
        self.unused: dict[str, lazy.FileTensor] = {}
        quant_format: Any = format_for(settings)
        try:
            for weight in stored_weights(key_map, stored, quant_format, settings) if settings else ():
                for matrix in weight.matrices:
                    if quantized := _quantized(quant_format, settings, weight, matrix):
                        self._decode(key_map, weight, quantized, dtype)
                        continue
                    for key in (key for suffix, key in matrix.keys.items() if suffix in quant_format.unused):
                        if key_map.target(key).key not in key_map.empty:
                            self.unused[key] = stored[key]
                            del self.tensors[key]
        except (TypeError, LookupError, ArithmeticError) as error:  # For example, from a block size of 0.
            raise CommandError(f"the base's quantization config does not describe its tensors: {error!r}") from error

    def _decode(self, key_map: KeyMap, weight: StoredWeight, matrix: QuantizedMatrix, dtype: torch.dtype) -> None:
        key, values = matrix.stored.key, matrix.values(dtype)
        # Per-expert matrices are (out, in) either way. Others get the orientation that the load expects.
        transposed = not (weight.projections or weight.transposed == key_map.transposes(key, values.shape))
        self.tensors[key] = lazy.transpose_if(transposed, values)
        self.matrices[self.tensors[key]] = matrix._replace(transposed=transposed)
        for other in set(matrix.stored.keys.values()) - {key}:
            del self.tensors[other]


def _quantized(
    quant_format: Format, settings: Settings, weight: StoredWeight, matrix: StoredMatrix
) -> QuantizedMatrix | None:
    """None if the matrix is not quantized."""
    if weight.is_stack and not weight.is_per_expert:
        site = weight.site(matrix, settings) if quant_format.is_quantized(matrix.tensors) else None
    else:  # The shape comes from the codes, since the model may lack this layer or convert it.
        codes = matrix.tensors.get("weight")
        count = codes.shape[0] if codes is not None and len(codes.shape) == 3 and is_one_byte(codes) else None
        shape = quant_format.stored_shape({"weight": unstack(codes)[0]} if count else matrix.tensors, settings)
        site = shape and Site(matrix.names, *shape, settings, count)
    return None if site is None else QuantizedMatrix(matrix, quant_format.layout(site, matrix.tensors), site.experts)


def has_quantized_dtype(tensor: lazy.AnyTensor) -> bool:
    """Whether it holds integers or 8-bit floats."""
    return is_one_byte(tensor) or not tensor.dtype.is_floating_point


def refuse_leftovers(
    key_map: KeyMap, parameters: Mapping[str, lazy.AnyTensor], unknown: Mapping[str, lazy.AnyTensor]
) -> None:
    """Refuse codes and scales that `Decoded` left as they were.

    `parameters` has the base's tensors by the model's keys, and `unknown` those that the model has no place for.
    This is stricter than the load's `refuse_undecoded`, which passes FP8 without scales, scales without codes, and
    layers that the model lacks. A merge would copy those into a checkpoint whose config says that it is unquantized.
    """
    problem = f"and its config does not say how to decode it. {ADVICE}"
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
