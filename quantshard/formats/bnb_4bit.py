"""bitsandbytes' NF4 and FP4: two values to a byte, in any storage dtype, and a scale for each block."""

import functools
import json
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantshard import ranges
from quantshard.checkpoint import Request, Stored, bytes_of
from quantshard.distributed import Placement, Shard, as_bytes, full_tensor, new_sharded_parameter, set_shard
from quantshard.formats.base import Decoder, Selection, Settings, Site
from quantshard.formats.bnb import Bitsandbytes, is_8bit, library
from quantshard.formats.packing import Packing, Parts, padded
from quantshard.formats.scales import Scales

_BLOCK = 64
_NESTED_BLOCK = 256
_TABLES = ("quant_map", "nested_absmax", "nested_quant_map")
_SETTINGS = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")


def quant_state(holder: Tensor | nn.Module | None) -> Any:
    """The `QuantState` of a weight or layer, if any. Under FSDP the weight is plain, and the layer has it."""
    own = getattr(holder, "__dict__", {}).get("quant_state")
    return (quant_state(holder._parameters.get("weight")) or own) if isinstance(holder, nn.Module) else own


class _Decoder(NamedTuple):
    """The `Decoder` of a linear layer's weight or a stack of experts. `state` is its `QuantState`."""

    state: Any
    shape: tuple[int, ...]
    nbytes: int
    dtype: torch.dtype
    selected: range | None = None
    """If set, the data has only these flat values, followed by their scales."""

    def dequantize(self, data: Tensor, dtype: torch.dtype, experts: Sequence[int | None] | None = None) -> Tensor:
        *_, rows, columns = self.shape
        state, origin = (
            (self._state_of(self.selected, data), self.selected.start) if self.selected else (self.state, 0)
        )
        values = data.new_empty(self.shape if experts is None else (len(experts), rows, columns), dtype=dtype)
        for place, run in [(0, range(len(values)))] if experts is None else ranges.consecutive(experts):
            _decode_into(values[place : place + len(run)], state, data, run.start * rows * columns - origin)
        return values

    def select(self, experts: range) -> Selection:
        """The codes and scales of the blocks that these experts touch, and a decoder for them."""
        state, size = self.state, self.shape[1] * self.shape[2]
        step = state.blocksize * (state.state2.blocksize if state.nested else 1)
        values = ranges.overlap(ranges.widened(ranges.scaled(experts, size), step), range(self.shape[0] * size))
        scales = ranges.scaled(ranges.covering(values, state.blocksize), self._scale_dtype.itemsize)
        return Selection(self._replace(selected=values), [_codes_of(values)], Scales(state, "absmax"), scales)

    @property
    def _scale_dtype(self) -> torch.dtype:
        return torch.uint8 if self.state.nested else torch.float32

    def _state_of(self, values: range, data: Tensor) -> SimpleNamespace:
        """What stands for the `QuantState` of a weight that has only these values."""
        own = SimpleNamespace(**vars(self.state))
        own.shape, own.absmax = torch.Size([len(values)]), data[len(_codes_of(values)) :].view(self._scale_dtype)
        if own.nested:
            own.state2 = SimpleNamespace(**vars(own.state2))
            own.state2.absmax = own.state2.absmax[values.start // (own.blocksize * own.state2.blocksize) :]
        return own


def _codes_of(values: range) -> range:
    """The bytes with the codes of these flat values, which begin at a block."""
    return padded(values.start // 2, ranges.ceil_div(len(values), 2))


class Bnb4Bit(Bitsandbytes):
    name = "4-bit bitsandbytes"
    marks = suffixes = tuple(f"weight.{key}" for key in ("absmax", *_TABLES, *_SETTINGS))

    def handles(self, settings: Settings) -> bool:
        return (super().handles(settings) or bool(settings.get("load_in_4bit"))) and not is_8bit(settings)

    def bits(self, settings: Settings) -> int:
        return 4

    def stored_shape(self, stored: Stored, settings: Settings) -> tuple[int, int] | None:
        states = (stored[key] for name in _SETTINGS if (key := f"weight.{name}") in stored)
        return next((tuple(json.loads(bytes_of(state))["shape"]) for state in states), None)

    def describe(self, parts: Parts, site: Site) -> None:
        if parts.stored:  # bitsandbytes checks them against the quant state that is among them.
            return parts.carry("weight", *self.suffixes)
        count, is_nested = site.outputs * site.inputs, site.settings.get("bnb_4bit_use_double_quant")
        parts.take("weight", [torch.uint8], (ranges.ceil_div(count, 2), 1))
        parts.take("weight.absmax", [torch.uint8 if is_nested else torch.float32], (ranges.ceil_div(count, _BLOCK),))
        if is_nested:
            parts.take("weight.nested_absmax", [torch.float32], (ranges.ceil_div(count, _BLOCK * _NESTED_BLOCK),))

    def decode(self, packing: Packing, tensors: Mapping[str, Tensor], outputs: range, inputs: range) -> Tensor:
        data = as_bytes(tensors["weight"])
        state = library().functional.QuantState.from_dict(
            {key: tensors[key] for key in self.suffixes if key in tensors}, data.device
        )
        rows = data.new_empty((len(outputs), state.shape[1]), dtype=state.dtype)
        _decode_into(rows, state, data, outputs.start * state.shape[1])
        return rows[:, ranges.within(inputs, 0)]

    def encode(self, matrix: Tensor, settings: Settings) -> dict[str, Tensor]:
        quant_type, is_nested = settings.get("bnb_4bit_quant_type", "fp4"), settings.get("bnb_4bit_use_double_quant")
        codes, state = library().functional.quantize_4bit(
            matrix, quant_type=quant_type, compress_statistics=bool(is_nested)
        )
        return {"weight": codes} | {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}

    def owns(self, parameter: Tensor) -> bool:
        return type(parameter).__name__ == "Params4bit"

    def is_packed(self, holder: Tensor | nn.Module) -> bool:
        return quant_state(holder) is not None

    def read(self, request: Request) -> nn.Parameter | None:
        if "weight.absmax" in request.stored:
            return _read_packed(request)
        source = request.stored["weight"]
        fills_words = ranges.ceil_div(source.numel, 2) % request.empty.quant_storage.itemsize == 0
        return _quantize(request) if source.dtype.is_floating_point and fills_words else None

    def decoders(self, module: nn.Module) -> Mapping[str, Decoder]:
        states = vars(module).get("expert_states") or {"weight": quant_state(module)}
        return {
            name: _Decoder(state, tuple(state.shape), ranges.ceil_div(state.shape.numel(), 2), state.dtype)
            for name, state in states.items()
            if state is not None
        }

    def scales(self, holder: Tensor | nn.Module) -> Scales:
        return Scales(quant_state(holder), "absmax")

    def prepare(self, layer: nn.Module, plain_weight: bool) -> None:
        # On some CPUs bitsandbytes reorders a weight in place for inference, which the next gather would undo.
        layer.support_avx512bf16_for_cpu = False
        if plain_weight:
            layer.quant_state = quant_state(layer)
            if layer.weight.nbytes % 4:
                layer.register_forward_pre_hook(functools.partial(_trim_padding, layer.weight.nbytes))

    def as_weight(self, layer: nn.Module, plain: nn.Parameter) -> nn.Parameter:
        return library().nn.Params4bit(
            plain.data, quant_state=layer.quant_state, quant_storage=plain.dtype, bnb_quantized=True
        )

    def entries(self, layer: nn.Module, scales: Tensor | None) -> dict[str, Tensor]:
        entries = {**quant_state(layer).as_dict(packed=True), "absmax": scales}
        return {f"weight.{key}": value for key, value in entries.items()}

    def restore(self, layer: nn.Module, entries: Mapping[str, Tensor]) -> None:
        state = layer.quant_state = quant_state(layer)
        for name, value in vars(library().functional.QuantState.from_dict(dict(entries), state.code.device)).items():
            setattr(state, name, value)


def _decode_into(values: Tensor, state: Any, data: Tensor, start: int) -> None:
    """Fill `values` with a weight's flat values from the index `start` on. `data` has all of the weight's bytes."""
    dequantize, wanted = torch.ops.bitsandbytes.dequantize_4bit, range(start, start + values.numel())
    blocks = ranges.overlap(ranges.widened(wanted, state.blocksize), range(state.shape.numel()))
    codes = data[blocks.start // 2 : ranges.ceil_div(blocks.stop, 2)].view(-1, 1)
    scales = _scales(state, ranges.covering(blocks, state.blocksize))
    # With AVX-512 the CPU kernel takes wrong scales for rows that end inside a block, so it gets a single row.
    shape = values.shape if data.is_cuda and blocks == wanted else (1, len(blocks))
    arguments = codes, scales, state.blocksize, state.quant_type, shape, state.dtype
    if data.is_cuda and blocks == wanted and values.dtype == state.dtype:
        dequantize.out(*arguments, out=values)
    else:
        values.view(-1).copy_(dequantize.default(*arguments).view(-1)[ranges.within(wanted, blocks.start)])


def _scales(state: Any, blocks: range) -> Tensor:
    """The float32 scales of these blocks, with double quantization undone."""
    stored = full_tensor(state.absmax)
    if not state.nested:
        return stored[ranges.within(blocks, 0)]
    nested, covering = state.state2, ranges.widened(blocks, state.state2.blocksize)
    own = nested.absmax[covering.start // nested.blocksize : covering.stop // nested.blocksize]
    arguments = stored[ranges.within(covering, 0)], own, nested.code.to(own.device), nested.blocksize, nested.dtype
    scales = torch.ops.bitsandbytes.dequantize_blockwise.default(*arguments)
    return scales[ranges.within(blocks, covering.start)].add_(state.offset).float()


def _quantize(request: Request) -> nn.Parameter:
    """Quantize the blocks of a 16-bit weight that cover this rank's shard."""
    (reader, placement, _, empty, _, dtype), source = request, request.stored["weight"]
    blocksize, quant_type, storage = empty.blocksize, empty.quant_type, empty.quant_storage

    def quantize(values: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ops.bitsandbytes.quantize_4bit.default(values.to(dtype), blocksize, quant_type, torch.uint8)

    weight = placement.empty_shard((ranges.ceil_div(source.numel, 2) // storage.itemsize, 1), storage)
    scales = reader.quantize(source, weight, blocksize, blocksize // 2, quantize)
    code = _code(quant_type, placement.group.device).clone()  # safetensors refuses to save shared tensors.
    state = library().functional.QuantState(
        new_sharded_parameter(scales), torch.Size(source.shape), code, blocksize, quant_type, dtype
    )
    if empty.compress_statistics:
        reader.when_gathered(scales, functools.partial(_keep_compressed, state, placement))
    return _parameter(weight, state, empty.compress_statistics, empty.module)


@functools.cache
def _code(quant_type: str, device: torch.device) -> Tensor:
    """The 16 values that the codes stand for."""
    return library().functional.get_4bit_type(quant_type, device=device)


def compress_scales(state: Any, absmax: Tensor) -> Tensor:
    """Double quantization: set the nested state, and return the scales' codes. It needs the mean of all scales."""
    state.offset, state.nested = absmax.mean(), True
    codes, state.state2 = library().functional.quantize_blockwise(absmax - state.offset, blocksize=_NESTED_BLOCK)
    return codes


def _keep_compressed(state: Any, placement: Placement, absmax: Tensor) -> None:
    """Double-quantize a weight's gathered scales, and keep this rank's shard of them."""
    state.absmax = new_sharded_parameter(placement.for_scales.shard_of(compress_scales(state, absmax)))


def _read_packed(request: Request) -> nn.Parameter:
    """Read this rank's shard of a weight that is stored quantized."""
    reader, placement, tables = request.reader, request.placement, dict(request.stored)
    weight, absmax = tables.pop("weight"), tables.pop("weight.absmax")
    entries = {key: table[...] for key, table in tables.items()}
    state = library().functional.QuantState.from_dict({**entries, "absmax": torch.empty(0)}, placement.group.device)
    state.absmax = new_sharded_parameter(reader.copy(absmax, absmax.dtype, placement.for_scales))
    return _parameter(reader.copy(weight, weight.dtype, placement), state, state.nested, request.layer)


def _parameter(weight: Shard, state: Any, nested: bool, layer: nn.Module | None) -> nn.Parameter:
    """A sharded `Params4bit`."""
    settings = {"blocksize": state.blocksize, "quant_type": state.quant_type, "quant_storage": weight.local.dtype}
    parameter = library().nn.Params4bit(
        quant_state=state, compress_statistics=nested, module=layer, bnb_quantized=True, **settings
    )
    if layer is not None:
        layer.quant_state = state
    return set_shard(parameter, weight, is_packed=True)


def _trim_padding(size: int, layer: nn.Module, args: object) -> None:
    """A forward pre-hook that drops the bytes with which FSDP1 has padded a weight."""
    if layer.weight.nbytes != size:
        data = as_bytes(layer.weight)[:size].view(-1, 1)
        layer.weight = library().nn.Params4bit(data, quant_state=layer.quant_state, bnb_quantized=True)
