"""bitsandbytes' NF4 and FP4: two values to a byte, in any storage dtype, and a scale for each block."""

import functools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quantshard import ranges
from quantshard.checkpoint import Request, Stored, bytes_of
from quantshard.distributed import Placement, Shard, as_bytes, new_sharded_parameter, set_shard
from quantshard.formats.base import Decoder, Settings, Site, Tensors
from quantshard.formats.bnb import Bitsandbytes, is_8bit, library
from quantshard.formats.bnb_4bit_decoder import Decoder4Bit, decode_with_library
from quantshard.formats.bnb_4bit_recoder import Recoder4Bit
from quantshard.formats.packing import Packing, Parts
from quantshard.formats.recoder import Recoder
from quantshard.formats.scales import Scales

_BLOCK = 64
_NESTED_BLOCK = 256
_TABLES = ("quant_map", "nested_absmax", "nested_quant_map")
_SETTINGS = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")
_MEAN_SCALE = "nested_offset"
_SCALES_AT_ONCE = 2**23
_STATE_BYTES = 256
"""More than the JSON of any quant state needs."""


def _block(settings: Settings) -> int:
    """transformers has no such setting, but bitsandbytes' default is larger on some of AMD's GPUs."""
    return settings.get("blocksize", _BLOCK)


def _is_nested(settings: Settings) -> bool:
    return bool(settings.get("bnb_4bit_use_double_quant"))


def quant_state(holder: Tensor | nn.Module | None) -> Any:
    """The `QuantState` of a weight or layer, if any. Under FSDP the weight is plain, and the layer has it."""
    own = getattr(holder, "__dict__", {}).get("quant_state")
    return (quant_state(holder._parameters.get("weight")) or own) if isinstance(holder, nn.Module) else own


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
        count = site.outputs * site.inputs
        blocks, is_nested = ranges.ceil_div(count, _block(site.settings)), _is_nested(site.settings)
        parts.take("weight", [torch.uint8], (ranges.ceil_div(count, 2), 1))
        parts.take("weight.absmax", [torch.uint8 if is_nested else torch.float32], (blocks,))
        if is_nested:
            parts.take("weight.nested_absmax", [torch.float32], (ranges.ceil_div(blocks, _NESTED_BLOCK),))

    def _state(self, tensors: Tensors, device: torch.device) -> Any:
        entries = {key: tensors[key] for key in self.suffixes if key in tensors}
        return library().functional.QuantState.from_dict(entries, device)

    def decode(
        self, packing: Packing, tensors: Tensors, outputs: range, inputs: range, device: torch.device | None = None
    ) -> Tensor:
        data = as_bytes(tensors["weight"])
        state = self._state(tensors, data.device)
        rows = data.new_empty((len(outputs), state.shape[1]), dtype=state.dtype, device=device)
        decode_with_library(rows, state, data, state.absmax, outputs.start * state.shape[1], state.dtype)
        return rows[:, ranges.within(inputs, 0)]

    def recoder(self, packing: Packing, tensors: Tensors) -> Recoder:
        return Recoder4Bit(self._state(tensors, torch.device("cpu")), tensors)

    def encode(self, matrix: Tensor, settings: Settings) -> dict[str, Tensor]:
        quant_type = settings.get("bnb_4bit_quant_type", "fp4")
        codes, state = library().functional.quantize_4bit(matrix, blocksize=_block(settings), quant_type=quant_type)
        if _is_nested(settings):
            state.absmax = compress_scales(state, state.absmax, settings.get(_MEAN_SCALE))
        return {"weight": codes} | {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}

    def grain(self, inputs: int, settings: Settings) -> int:
        return _block(settings) * (_NESTED_BLOCK if _is_nested(settings) else 1)

    def settings_for_runs(self, runs: Iterable[Tensor], settings: Settings) -> Settings:
        """Double quantization subtracts the mean of all scales."""
        if not _is_nested(settings):
            return settings
        block, scales, total, count = _block(settings), list[Tensor](), 0.0, 0
        for run in runs:
            padded = nn.functional.pad(run.reshape(-1).abs(), (0, -run.numel() % block))
            if sum(map(len, scales)) > _SCALES_AT_ONCE:
                total += torch.cat(scales).double().sum().item()
                scales.clear()
            scales.append(padded.view(-1, block).amax(1).float())
            count += len(scales[-1])
        rest = torch.cat(scales)  # If these are all, their mean is the library's to the last bit.
        return {**settings, _MEAN_SCALE: (total + rest.mean().item() * len(rest)) / count}

    def fixed_entries(self, shape: tuple[int, int], dtype: torch.dtype, settings: Settings) -> dict[str, Tensor]:
        entries = self.encode(torch.ones(1, _block(settings), dtype=dtype), settings)
        key = next(key for name in _SETTINGS if (key := f"weight.{name}") in entries)
        text = json.dumps(json.loads(bytes_of(entries[key])) | {"shape": shape}).ljust(_STATE_BYTES)
        tables = {name: each for name, each in entries.items() if name.endswith("quant_map")}
        return tables | {key: torch.tensor(list(text.encode()), dtype=torch.uint8)}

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
            name: Decoder4Bit(state, tuple(state.shape), ranges.ceil_div(state.shape.numel(), 2), state.dtype)
            for name, state in states.items()
            if state is not None
        }

    def as_matmul(self, layer: Any, input: Tensor) -> tuple[Decoder, torch.dtype] | None:
        of_weight = quant_state(layer._parameters.get("weight"))
        if (state := of_weight or vars(layer).get("quant_state")) is None or _has_faster_kernel(layer, state, input):
            return None
        if type(layer).forward.__qualname__ != "Linear4bit.forward":  # A subclass has its own.
            return None
        decoder = Decoder4Bit(state, state.shape, ranges.ceil_div(state.shape.numel(), 2), None)
        # Its own forward pass has two side effects. DoRA needs the second, which wraps FSDP1's plain weight.
        if not layer.compute_type_is_set:
            layer.set_compute_type(input)
            layer.compute_type_is_set = True
        if of_weight is None and layer.weight.nbytes == decoder.nbytes:
            library().nn.modules.fix_4bit_weight_quant_state_from_module(layer)
        return decoder, layer.compute_dtype or input.dtype

    def scales(self, holder: Tensor | nn.Module) -> Scales:
        return Scales(quant_state(holder), "absmax")

    def prepare(self, layer: nn.Module, plain_weight: bool) -> None:
        # On some CPUs bitsandbytes reorders a weight in place for inference, which the next gather would undo.
        layer.support_avx512bf16_for_cpu = False
        if plain_weight:
            layer.quant_state = quant_state(layer)
            if layer.weight.nbytes % 4:
                trim: Any = functools.partial(_trim_padding, layer.weight.nbytes)
                trim.is_idle = lambda: True  # Our own decoder reads past padding.
                layer.register_forward_pre_hook(trim)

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


def _has_faster_kernel(layer: Any, state: Any, input: Tensor) -> bool:
    """Whether bitsandbytes multiplies without dequantizing, as it does to generate a token, or on some CPUs."""
    if not input.is_cpu:
        return bool(input.shape[-2] == 1 and not torch.is_grad_enabled())
    repacks = getattr(layer, "support_avx512bf16_for_cpu", False) and not (layer.training or input.requires_grad)
    return bool(repacks or getattr(state, "packing_format_for_cpu", False))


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


def compress_scales(state: Any, absmax: Tensor, mean: float | None = None) -> Tensor:
    """Double quantization: set the nested state, and return the codes. It needs all scales, or their `mean`."""
    state.offset, state.nested = absmax.mean() if mean is None else absmax.new_tensor(mean), True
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
