"""bitsandbytes' NF4 and FP4: two values to a byte, in any storage dtype, and a scale for each block."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantshard import core
from quantshard.core import ranges
from quantshard.core.parameter import read

_BLOCK = 64
_NESTED_BLOCK = 256
_TABLES = ("quant_map", "nested_absmax", "nested_quant_map")
_SETTINGS = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")


def quant_state(holder: Tensor | nn.Module | None) -> Any:
    """FSDP swaps a layer's weight for a plain tensor, and then only the layer has the state."""
    own = getattr(holder, "__dict__", {}).get("quant_state")
    return (quant_state(holder._parameters.get("weight")) or own) if isinstance(holder, nn.Module) else own


class Bnb4Bit(core.Format):
    name = "4-bit bitsandbytes"
    suffixes = tuple(f"weight.{key}" for key in ("absmax", *_TABLES, *_SETTINGS))

    def handles(self, settings: Mapping[str, object]) -> bool:
        is_8bit = settings.get("load_in_8bit") or settings.get("_load_in_8bit")
        return bool(settings.get("quant_method") == "bitsandbytes" or settings.get("load_in_4bit")) and not is_8bit

    def owns(self, parameter: Tensor) -> bool:
        return type(parameter).__name__ == "Params4bit"

    def is_packed(self, holder: Tensor | nn.Module) -> bool:
        return quant_state(holder) is not None

    def footprint(self, shape: torch.Size, settings: Mapping[str, object]) -> tuple[float, float]:
        scale = 1 + 4 / _NESTED_BLOCK if settings.get("bnb_4bit_use_double_quant") else 4
        return shape.numel() / 2, shape.numel() / _BLOCK * scale

    def read(self, request: core.Request) -> nn.Parameter | None:
        reader, layer, empty, stored, dtype = request
        if "weight.absmax" in stored:
            return _read_packed(reader, layer, stored)
        source = stored["weight"]
        fills_words = ranges.ceil_div(source.numel, 2) % empty.quant_storage.itemsize == 0
        return _quantize(reader, empty, source, dtype) if source.dtype.is_floating_point and fills_words else None

    def open(self, names: Sequence[str], stored: core.Stored, settings: Mapping[str, Any]) -> core.Opened | None:
        if not (found := [key for key in _SETTINGS if f"weight.{key}" in stored]):
            return None
        outputs, inputs = json.loads(core.bytes_of(stored[f"weight.{found[0]}"]))["shape"]
        return core.Opened((outputs, inputs), _window)

    def shape(self, weight: Tensor) -> torch.Size:
        return quant_state(weight).shape

    def scales(self, holder: Tensor | nn.Module) -> core.Scales:
        return core.Scales(quant_state(holder), "absmax")

    def prepare(self, layer: nn.Module, plain_weight: bool) -> None:
        # On some CPUs bitsandbytes reorders a weight in place for inference, which the next gather would undo.
        layer.support_avx512bf16_for_cpu = False
        if plain_weight:
            layer.quant_state = quant_state(layer)
            if layer.weight.nbytes % 4:
                layer.register_forward_pre_hook(functools.partial(_trim_padding, layer.weight.nbytes))

    def as_weight(self, layer: nn.Module, plain: nn.Parameter) -> nn.Parameter:
        from bitsandbytes.nn import Params4bit

        return Params4bit(plain.data, quant_state=layer.quant_state, quant_storage=plain.dtype, bnb_quantized=True)

    def change_kept(self, layer: nn.Module, update: Tensor) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        state = quant_state(layer)
        before = dequantize_4bit(layer.weight.data, state)
        merged = quantize_4bit(before + update, blocksize=state.blocksize, quant_type=state.quant_type)
        return dequantize_4bit(*merged) - before

    def entries(self, layer: nn.Module, scales: Tensor | None) -> dict[str, Tensor]:
        entries = {**quant_state(layer).as_dict(packed=True), "absmax": scales}
        return {f"weight.{key}": value for key, value in entries.items()}

    def restore(self, layer: nn.Module, entries: Mapping[str, Tensor]) -> None:
        from bitsandbytes.functional import QuantState

        state = layer.quant_state = quant_state(layer)
        for name, value in vars(QuantState.from_dict(dict(entries), state.code.device)).items():
            setattr(state, name, value)


def decode_into(values: Tensor, state: Any, data: Tensor, start: int) -> None:
    """Fill `values` with a weight's values from number `start` on. `data` is all of its bytes."""
    dequantize, wanted = torch.ops.bitsandbytes.dequantize_4bit, range(start, start + values.numel())
    whole = ranges.overlap(ranges.widened(wanted, state.blocksize), range(state.shape.numel()))
    codes = data[whole.start // 2 : ranges.ceil_div(whole.stop, 2)].view(-1, 1)
    scales = _scales(state, ranges.covering(whole, state.blocksize))
    # With AVX-512 the CPU kernel takes wrong scales for rows that end inside a block, so it gets a single row.
    shape = values.shape if data.is_cuda and whole == wanted else (1, len(whole))
    arguments = codes, scales, state.blocksize, state.quant_type, shape, state.dtype
    if data.is_cuda and whole == wanted and values.dtype == state.dtype:
        dequantize.out(*arguments, out=values)
    else:
        values.view(-1).copy_(dequantize.default(*arguments).view(-1)[ranges.within(wanted, whole.start)])


def _scales(state: Any, blocks: range) -> Tensor:
    stored = read(state.absmax)
    if not state.nested:
        return stored[ranges.within(blocks, 0)]
    nested, covering = state.state2, ranges.widened(blocks, state.state2.blocksize)
    own = nested.absmax[covering.start // nested.blocksize : covering.stop // nested.blocksize]
    arguments = stored[ranges.within(covering, 0)], own, nested.code.to(own.device), nested.blocksize, nested.dtype
    scales = torch.ops.bitsandbytes.dequantize_blockwise.default(*arguments)
    return scales[ranges.within(blocks, covering.start)].add_(state.offset).float()


def _window(tensors: Mapping[str, Tensor], outputs: range, inputs: range) -> Tensor:
    from bitsandbytes.functional import QuantState

    state = QuantState.from_dict({key: each for key, each in tensors.items() if key != "weight"}, torch.device("cpu"))
    rows = torch.empty(len(outputs), state.shape[1], dtype=state.dtype)
    decode_into(rows, state, core.as_bytes(tensors["weight"]), outputs.start * state.shape[1])
    return rows[:, ranges.within(inputs, 0)]


def _quantize(reader: core.Reader, empty: nn.Parameter, source: core.StoredTensor, dtype: torch.dtype) -> nn.Parameter:
    from bitsandbytes.functional import QuantState

    blocksize, quant_type, storage = empty.blocksize, empty.quant_type, empty.quant_storage

    def quantize(values: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ops.bitsandbytes.quantize_4bit.default(values.to(dtype), blocksize, quant_type, torch.uint8)

    weight = reader.group.empty_share((ranges.ceil_div(source.numel, 2) // storage.itemsize, 1), storage)
    scales = reader.quantize(source, weight, blocksize, blocksize // 2, quantize)
    code = _code(quant_type, reader.group.device).clone()  # safetensors refuses to save shared tensors.
    state = QuantState(core.new_sharded(scales), torch.Size(source.shape), code, blocksize, quant_type, dtype)
    if empty.compress_statistics:
        reader.when_whole(scales, functools.partial(_keep_compressed, state, reader.group))
    return _parameter(weight, state, empty.compress_statistics, empty.module)


@functools.cache
def _code(quant_type: str, device: torch.device) -> Tensor:
    from bitsandbytes.functional import get_4bit_type

    return get_4bit_type(quant_type, device=device)


def compress_scales(state: Any, absmax: Tensor) -> Tensor:
    """Double quantization subtracts the mean of all of a weight's scales."""
    from bitsandbytes.functional import quantize_blockwise

    state.offset, state.nested = absmax.mean(), True
    codes, state.state2 = quantize_blockwise(absmax - state.offset, blocksize=_NESTED_BLOCK)
    return codes


def _keep_compressed(state: Any, group: core.ShardGroup, absmax: Tensor) -> None:
    state.absmax = core.new_sharded(group.share_of(compress_scales(state, absmax), in_words=True))


def _read_packed(reader: core.Reader, layer: nn.Module, stored: Mapping[str, core.StoredTensor]) -> nn.Parameter:
    from bitsandbytes.functional import QuantState

    tables = dict(stored)
    weight, absmax = tables.pop("weight"), tables.pop("weight.absmax")
    entries = {key: table[...] for key, table in tables.items()}
    state = QuantState.from_dict({**entries, "absmax": torch.empty(0)}, reader.group.device)
    state.absmax = core.new_sharded(reader.copy(absmax, absmax.dtype, in_words=True))
    return _parameter(reader.copy(weight, weight.dtype), state, state.nested, layer)


def _parameter(weight: core.Share, state: Any, nested: bool, layer: nn.Module | None) -> nn.Parameter:
    from bitsandbytes.nn import Params4bit

    settings = {"blocksize": state.blocksize, "quant_type": state.quant_type, "quant_storage": weight.local.dtype}
    parameter = Params4bit(quant_state=state, compress_statistics=nested, module=layer, bnb_quantized=True, **settings)
    if layer is not None:
        layer.quant_state = state
    return core.hold(parameter, weight, is_packed=True)


def _trim_padding(size: int, layer: nn.Module, args: object) -> None:
    from bitsandbytes.nn import Params4bit

    if layer.weight.nbytes != size:
        data = core.as_bytes(layer.weight)[:size].view(-1, 1)
        layer.weight = Params4bit(data, quant_state=layer.quant_state, bnb_quantized=True)
