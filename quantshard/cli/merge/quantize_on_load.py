"""Gives a 16-bit base the values that it had in training, when it was quantized while loading."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from quantshard import ranges
from quantshard.architectures import is_transposed
from quantshard.cli.merge import base_tensors, layer_names, lazy
from quantshard.cli.merge.base_checks import Record
from quantshard.errors import CommandError
from quantshard.formats import FLOATS, Format, Packing, Settings, Site, format_for
from quantshard.mapping.key_map import PER_EXPERT, KeyMap
from quantshard.mapping.packings import Packer
from quantshard.saving import base_record

_BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": False}
_SETTINGS: dict[str, dict[str, Any]] = {
    **{name: _BITSANDBYTES | {"load_in_4bit": True, "bnb_4bit_quant_type": name} for name in ("nf4", "fp4")},
    "int8": _BITSANDBYTES | {"load_in_8bit": True},
    "eetq": {"quant_method": "eetq", "weights": "int8"},
}
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}
_last_run, _last_matrix = lazy.LastResult(), lazy.LastResult()


def _is_among(values: Iterable[object]) -> Callable[[object], bool]:
    return lambda value: any(type(value) is type(each) and value == each for each in values)


_BITSANDBYTES_SETTINGS = {
    "bnb_4bit_quant_type": _is_among(["nf4", "fp4"]),
    "bnb_4bit_use_double_quant": _is_among([False, True]),
    "bnb_4bit_compute_dtype": _is_among(_DTYPES),
    "blocksize": _is_among([2**power for power in range(5, 13)]),
    "llm_int8_threshold": lambda value: type(value) is float,
}
"""What is taken from a record, and the check of each value."""


class Quantization(NamedTuple):
    """How a load quantized the base."""

    format: Format
    settings: Settings
    dtype: torch.dtype
    """The load's, to which the weights were cast first."""
    keys: list[str]
    """The quantized weights, as the model in training named them."""

    @staticmethod
    def recorded(record: Record) -> "Quantization | None":
        if not (fields := record.quantization):
            return None
        recorded, quant_format = fields["config"], format_for(fields["config"])
        if not (quant_format and quant_format.quantizes_on_load):
            raise CommandError(
                f"the adapter was trained on a base that was quantized to {base_record.format_name(recorded)} while "
                "loading, which merge cannot repeat. To merge into the 16-bit values, pass --onto original."
            )
        settings = next(each for each in _SETTINGS.values() if format_for(each) is quant_format)
        if quant_format.has_own_layers:
            settings = settings | {name: recorded[name] for name in _BITSANDBYTES_SETTINGS if name in recorded}
        checks = {**_BITSANDBYTES_SETTINGS, "dtype": _is_among(_DTYPES)}
        for name, value in {**settings, "dtype": fields["dtype"]}.items():
            if name in checks and not checks[name](value):
                raise CommandError(f"the adapter's {base_record.FILE} has {value!r:.40} for {name}. Use --onto.")
        return Quantization(quant_format, settings, _DTYPES[fields["dtype"]], fields["weights"])

    @staticmethod
    def named(onto: str, key_map: KeyMap, dtype: torch.dtype) -> "Quantization":
        """From a value of --onto such as `nf4+double`, for the layers that transformers quantizes by default."""
        name, *extras = onto.split("+")
        settings = _SETTINGS[name] | ({"bnb_4bit_use_double_quant": True} if "double" in extras else {})
        quant_format: Any = format_for(settings)
        selected = Packer(key_map, quant_format, settings).from_config(with_experts="experts" in extras)
        return Quantization(quant_format, settings, dtype, [each.weight.key for each in selected])

    def __str__(self) -> str:
        name = self.settings.get("bnb_4bit_quant_type", "fp4").upper()
        double = " with double quantization" if self.settings.get("bnb_4bit_use_double_quant") else ""
        return name + double if self.format.bits(self.settings) == 4 else self.format.name


class LoadedWeight:
    """A matrix or a stack that is quantized as it is read. A stack counts as one tall matrix.

    Attributes:
        values: What its codes stand for, oriented like the tensor that it was made from.
        transposed: Whether that is the transpose of what is quantized.
    """

    def __init__(self, tensor: lazy.AnyTensor, transposed: bool, how: Quantization, dtype: torch.dtype) -> None:
        self.how, self.transposed = how, transposed
        self._source = lazy.of(lazy.transpose_if(transposed, tensor), how.dtype)
        self.shape = self._source.shape
        self.grain = how.format.grain(self.shape[-1], how.settings)
        self._settings: Settings | None = None
        self._lock = threading.Lock()
        read = lazy.remembering(self, lambda *block: self._read(*block).to(dtype))
        self.values = lazy.transpose_if(transposed, lazy.LazyTensor(self.shape, dtype, read))

    @property
    def settings(self) -> Settings:
        """The settings for any run of the weight. They may take a pass over all of it."""
        with self._lock:
            if self._settings is None:
                runs = ranges.aligned_pieces(range(math.prod(self.shape)), lazy.block_values(), self.grain)
                self._settings = self.how.format.settings_for_runs(map(self._flat, runs), self.how.settings)
            return self._settings

    def encoded(self, span: range) -> tuple[Packing, dict[str, torch.Tensor]]:
        """The packing and the tensors of these flat values, which begin and end at a grain, or with the weight."""

        def encode() -> tuple[Packing, dict[str, torch.Tensor]]:
            settings, width = self.settings, self.shape[-1]
            matrix = self._flat(span).view(-1, len(span) if span.start % width or len(span) % width else width)
            packing = self.how.format.layout(Site(["run"], len(matrix), matrix.shape[1], settings), None)
            return packing, self.how.format.encode(matrix, settings)

        return _last_run.get(self, span, encode)

    def _flat(self, span: range) -> torch.Tensor:
        (height, width), rows = self.shape[-2:], ranges.covering(span, self.shape[-1])
        pieces = []
        for piece in ranges.aligned_pieces(rows, height, height):
            expert, first = divmod(piece.start, height)
            pieces.append(self._source.read(expert, range(first, first + len(piece)), range(width)))
        values = torch.cat(pieces) if pieces[1:] else pieces[0]
        return values.reshape(-1)[ranges.within(span, rows.start * width)]

    def _read(self, expert: int, rows: range, columns: range) -> torch.Tensor:
        height, width = self.shape[-2:]
        if len(columns) < width:  # Every such block needs all runs of its rows, so the matrix is kept.
            blocks = (self._read(expert, each, range(width)) for each in lazy.row_blocks(height, width))
            matrix = _last_matrix.get(self, expert, lambda: torch.cat([block.cpu() for block in blocks]))
            return lazy.of(matrix).read(0, rows, columns)
        wanted = ranges.scaled(range(expert * height + rows.start, expert * height + rows.stop), width)
        span = ranges.overlap(ranges.widened(wanted, self.grain), range(math.prod(self.shape)))
        packing, tensors = self.encoded(span)
        values = self.how.format.decode(packing, tensors, *map(range, packing.shape))
        return values.reshape(-1)[ranges.within(wanted, span.start)].view(-1, width)


class OnLoad:
    """Replaces the values of the base's tensors and parameters that the load quantized.

    Attributes:
        layers: The linear layers among them that a checkpoint can store quantized, by their `values`.
        count: The number of weights that were replaced.
    """

    def __init__(self, how: Quantization, key_map: KeyMap, dtype: torch.dtype, only_stacks: bool) -> None:
        """With `only_stacks`, the checkpoint's linear layers are quantized already."""
        self.how, self._key_map, self._dtype = how, key_map, dtype
        self.layers: dict[lazy.AnyTensor, LoadedWeight] = {}
        self.count, self.has_experts = 0, False
        self._linear_layers = set(layer_names.linear_layers(key_map))
        own = {key: self._own_key(key) for key in how.keys}
        dimensions = (3,) if only_stacks else (2, 3)
        self._keys = {key for key in own.values() if key and key_map.empty[key].ndim in dimensions}
        self._converted = [] if only_stacks else [key for key in how.keys if own[key] is None]

    def _own_key(self, key: str) -> str | None:
        """The model's key for one of the model in training, which may have been another class or release."""
        target = self._key_map.target(key) if key not in self._key_map.empty else None
        own = key if target is None else None if target.converter else target.key
        return own if own in self._key_map.empty else None

    def tensors(self, tensors: base_tensors.Tensors) -> base_tensors.Tensors:
        """Replace the matrices that were layers in training, but that this transformers stacks, splits or joins."""
        by_name = {self._name(key): key for key in tensors} if self._converted else {}
        result = dict(tensors)
        for trained in self._converted:
            if (key := by_name.get(self._name(trained))) is None or len(tensors[key].shape) != 2:
                raise CommandError(
                    f"the adapter was trained with a quantized {trained}, which the base does not have. Merge with "
                    "the release of transformers that trained it, or say with --onto what to merge onto."
                )
            self.has_experts |= bool(PER_EXPERT.fullmatch(key))
            result[key] = self._loaded(tensors[key], transposed=False).values
        return result

    def _name(self, key: str) -> str:
        return self._key_map.renamed(key).removeprefix(f"{self._key_map.model.base_model_prefix}.")

    def groups(self, groups: Iterator[base_tensors.TensorGroup]) -> Iterator[base_tensors.TensorGroup]:
        """Replace the parameters."""
        for group in groups:
            replaced = {key: self._parameter(key, each) for key, each in group.parameters.items()}
            if all(replaced[key] is each for key, each in group.parameters.items()):
                yield group
            else:
                yield group._replace(stored=group.to_stored(replaced), parameters=replaced)

    def _parameter(self, key: str, tensor: lazy.AnyTensor) -> lazy.AnyTensor:
        is_readable = tensor.dtype in FLOATS and len(tensor.shape) in (2, 3)  # Otherwise it is refused later.
        if key not in self._keys or not is_readable:
            return tensor
        module, is_stack = self._key_map.modules.get(key.rpartition(".")[0]), len(tensor.shape) == 3
        # bitsandbytes quantizes a stack as it lies, and everything else is quantized as (out, in).
        weight = self._loaded(tensor, is_transposed(module) and not (is_stack and self.how.format.has_own_layers))
        self.has_experts |= is_stack
        if key.removesuffix(".weight") in self._linear_layers:
            self.layers[weight.values] = weight
        return weight.values

    def _loaded(self, tensor: lazy.AnyTensor, transposed: bool) -> LoadedWeight:
        self.count += 1
        return LoadedWeight(tensor, transposed, self.how, self._dtype)
