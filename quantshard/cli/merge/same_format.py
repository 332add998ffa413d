"""`--format same`: the outputs that keep quantized matrices in the format that training had them in."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from quantshard.cli.merge import lazy, outputs
from quantshard.cli.merge.dequantize import QuantizedMatrix
from quantshard.cli.merge.outputs import Entry, Output, Piece, Rounder, Weight
from quantshard.cli.merge.quantize_on_load import LoadedWeight
from quantshard.cli.merge.rounding import Block
from quantshard.errors import CommandError
from quantshard.formats import Site
from quantshard.formats.coding_recoder import CodingRecoder
from quantshard.formats.recoder import Recoder


class _Change(NamedTuple):
    """The `Change` of a `Recoder`: one matrix of a weight, or only the rows `part` of it."""

    weight: Weight
    expert: int
    rounder: Rounder
    part: range | None = None

    def row_blocks(self, step: int) -> list[range]:
        height, width = self.weight.tensor.shape[-2:]
        return [range(len(self.part))] if self.part else lazy.row_blocks(height, width, step)

    def read(self, rows: range) -> Block:
        return self.rounder.read(self.weight, self.expert, self.part or rows, range(self.weight.tensor.shape[-1]))


class _Stored(NamedTuple):
    """A matrix or a fused stack that the base stores quantized."""

    matrix: QuantizedMatrix
    weight: Weight
    keys: dict[str, str]
    """The output's key for each suffix."""

    @property
    def code_suffix(self) -> str:
        return self.matrix.packing.parts[0].suffix

    def copy(self, suffixes: Iterable[str]) -> Output:
        return outputs.copy({self.keys[suffix]: self.matrix.stored.tensors[suffix] for suffix in suffixes})


def stored(
    weights: Mapping[str, Weight], matrices: Mapping[str, QuantizedMatrix], rounder: Rounder
) -> Iterator[Output]:
    """The outputs for the base's quantized `matrices`. Both arguments go by the output's keys."""
    families = defaultdict[object, list[_Stored]](list)
    for key, matrix in matrices.items():
        prefix = key.removesuffix(matrix.stored.key)  # A base without a head gets one with its new head.
        each = _Stored(matrix, weights[key], {suffix: prefix + own for suffix, own in matrix.stored.keys.items()})
        # The layers that a server may fuse are written together, if they may have to change one global scale.
        has_global_scale = getattr(matrix.packing.coding, "global_scale", None)
        siblings = matrix.stored.names[0].rpartition(".")[0], matrix.packing.shape[1], matrix.experts
        families[siblings if has_global_scale else key].append(each)
    for family in families.values():
        if all(each.weight.after is None for each in family):
            yield from (each.copy(each.keys) for each in family)
        else:
            yield _recoded(family, rounder)


def _recoded(family: Sequence[_Stored], rounder: Rounder) -> Output:
    def run(expert: int) -> Iterator[Piece]:
        recoders: list[Any] = [each.matrix.recoder(expert) for each in family]
        for each, recoder in zip(family, recoders, strict=True):
            yield from _codes(each, recoder, expert, rounder) if each.weight.after is not None else ()
        if family[1:]:
            CodingRecoder.share_global_scales(recoders)
        for each, recoder in zip(family, recoders, strict=True):
            for suffix in (suffix for suffix in each.keys if suffix != each.code_suffix):
                tensor = recoder.tensors[suffix]
                yield Piece(each.keys[suffix], expert * tensor.nbytes * each.matrix.has_slices(suffix), tensor)

    entries = {
        key: Entry.of(each.matrix.stored.tensors[suffix]) for each in family for suffix, key in each.keys.items()
    }
    tasks = [functools.partial(run, expert) for expert in range(family[0].matrix.experts or 1)]
    unchanged = (each.copy([each.code_suffix]) for each in family if each.weight.after is None)
    return outputs.together([Output(entries, lambda: tasks), *unchanged])


def _codes(stored: _Stored, recoder: Recoder, expert: int, rounder: Rounder) -> Iterator[Piece]:
    key, start = stored.keys[stored.code_suffix], expert * recoder.tensors[stored.code_suffix].nbytes
    orient = functools.partial(lazy.transpose_if, stored.matrix.transposed != recoder.transposed)
    try:
        for codes in recoder.codes(_Change(stored.weight.map(orient), expert, rounder)):
            yield Piece(key, start, codes)
            start += codes.nbytes
    except ValueError as error:
        raise CommandError(f"{key} cannot stay in its format: {error}. Use --format 16bit.") from error


def quantized_on_load(key: str, weight: Weight, loaded: LoadedWeight, rounder: Rounder) -> Output:
    """The output for a linear layer that the load quantized: the load's own codes and scales, with the update."""
    (quant_format, settings, dtype, _), (height, width), prefix = loaded.how, loaded.shape, key.removesuffix("weight")
    parts = quant_format.layout(Site([key], height, width, settings), None).parts
    weight = weight.map(functools.partial(lazy.transpose_if, loaded.transposed))

    def encoded(rows: range) -> dict[str, torch.Tensor]:
        packing, tensors = loaded.encoded(range(rows.start * width, rows.stop * width))
        if weight.after is None:
            return tensors
        recoder = quant_format.recoder(packing, tensors)
        (codes,) = recoder.codes(_Change(weight, 0, rounder, rows))
        return recoder.tensors | {parts[0].suffix: codes}

    def run() -> Iterator[Piece]:
        starts = Counter[str]()
        for tensors in map(encoded, lazy.row_blocks(height, width, math.lcm(loaded.grain, width) // width)):
            for suffix in (part.suffix for part in parts):
                yield Piece(prefix + suffix, starts[suffix], tensors[suffix])
                starts[suffix] += tensors[suffix].nbytes
        for suffix, tensor in quant_format.fixed_entries((height, width), dtype, loaded.settings).items():
            yield Piece(prefix + suffix, 0, tensor)

    entries = {part.suffix: Entry(part.dtype, part.shape) for part in parts}
    entries |= {
        suffix: Entry.of(each) for suffix, each in quant_format.fixed_entries((height, width), dtype, settings).items()
    }
    return Output({prefix + suffix: entry for suffix, entry in entries.items()}, lambda: [run])
