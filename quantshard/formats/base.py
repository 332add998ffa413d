"""The `Format` protocol: how a quantized checkpoint is recognised, laid out, decoded and encoded."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from quantshard.architectures import is_packable_linear
from quantshard.checkpoint import Request, Stored, is_one_byte
from quantshard.formats.coding_recoder import CodingRecoder
from quantshard.formats.packing import Packing, Parts
from quantshard.formats.recoder import Recoder
from quantshard.formats.scales import Scales
from quantshard.formats.settings import ANY_FORMAT, require_known

Settings = Mapping[str, Any]
"""The fields of a `quantization_config`."""
Tensors = Mapping[str, Tensor]
"""The tensors of one matrix, by suffix."""


class NotCoveredError(Exception):
    """A known variant of a format that cannot be sharded, so transformers must load it. The message names it."""


class Site(NamedTuple):
    """A matrix that may be quantized: a linear layer, one expert's projection, or a fused stack of experts."""

    names: Sequence[str]
    """The paths by which a config may name it. The first is the one that messages use."""
    outputs: int
    inputs: int
    settings: Settings
    experts: int | None = None
    """For a fused stack, the leading dimension of each of its tensors."""
    module: Any = None


def packable(sites: list[Site], head: nn.Module | None = None) -> list[Site]:
    """The experts, and the linear layers that a packed layer can replace, other than `head`."""
    return [site for site in sites if site.experts or (is_packable_linear(site.module) and site.module is not head)]


def _skip_list(site: Site) -> Sequence[str]:
    return site.settings.get("modules_to_not_convert") or site.settings.get("ignored_layers") or ()


def _as_regex(pattern: str) -> str:
    """The entry itself, or if it is no regex, what it means as a wildcard such as `*.mlp.gate`."""
    try:
        return re.compile(pattern).pattern
    except re.error:
        return ".*".join(map(re.escape, pattern.split("*")))


@functools.cache
def _starts_of_paths(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(rf"(?:{'|'.join(map(_as_regex, patterns))})(?:\.|$|(?<=\.))")


def _transformers_skips(site: Site) -> bool:
    """transformers takes each entry of the list as a regex for the first parts of a path, or as the end of one."""
    patterns = tuple(_skip_list(site))
    return bool(patterns) and any(
        name.endswith(patterns) or _starts_of_paths(patterns).match(name) for name in site.names
    )


class Decoder(Protocol):
    """Dequantizes one parameter of a running model."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the 16-bit parameter: a matrix, or (experts, rows, columns)."""

    @property
    def nbytes(self) -> int:
        """The size of the packed parameter, without an engine's padding."""

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype that it was quantized from. None if it decodes to that of the activations."""

    def dequantize(self, data: Tensor, dtype: torch.dtype, experts: Sequence[int | None] | None = None) -> Tensor:
        """The matrix, from the parameter's flat uint8 `data`. For a stack, (len(experts), rows, columns).

        The matrix of an expert that is given as None is left uninitialised.
        """


class Selection(NamedTuple):
    """What it takes to dequantize some consecutive experts of a stack. A stack's `Decoder` has `select` for this."""

    decoder: Decoder
    """Takes the bytes of `spans` and then those of `scale_span`, end to end. The experts keep their numbers."""
    spans: Sequence[range]
    """Bytes of the parameter. Each span is a multiple of 16 long, and so may pass the parameter's end."""
    scales: Scales | None = None
    """The stack's scales, if they lie outside the parameter."""
    scale_span: range = range(0)


class Format(ABC):
    """One way to store quantized weights.

    Most formats set `name`, `method` and `marks`, and write `describe`. Their layers are `PackedLinear`s.
    A format whose library brings layers of its own, as bitsandbytes does, also overrides the last section.
    """

    name: str
    method: str
    """The config's `quant_method`."""
    marks: tuple[str, ...] = ()
    """Key suffixes that only a quantized layer has, such as `qweight`."""
    unused: tuple[str, ...] = ()
    """Key suffixes of small tensors outside the linear layers, which only quantized activations would use."""
    known_keys: Collection[str] = ANY_FORMAT
    """The settings that may have any value."""
    known_values: ClassVar[Mapping[str, Collection[object]]] = {}
    """The settings that may have only these values."""
    quantizes_on_load = False
    """Whether a 16-bit checkpoint can be quantized to it while loading."""

    # Recognising a checkpoint

    def implied_settings(self, settings: Settings, config: Settings) -> Settings:
        """Settings that a quantization config leaves unsaid, or that the model's `config` has beside it."""
        return {}

    def handles(self, settings: Settings) -> bool:
        """Whether a quantization config asks for this format."""
        return bool(settings.get("quant_method") == self.method)

    def check(self, settings: Settings) -> None:
        """Refuse unknown settings, and raise `NotCoveredError` for a known variant that cannot be decoded."""
        if not self.has_own_layers:  # A library checks its own.
            require_known(self.name, settings, self.known_keys, self.known_values)

    def bits(self, settings: Settings) -> int:
        """The width of its narrowest codes."""
        return 8

    def is_quantized(self, stored: Stored) -> bool:
        """Whether these tensors of one layer, by suffix, are quantized."""
        return any(suffix in self.marks or is_one_byte(tensor) for suffix, tensor in stored.items())

    def is_excluded(self, site: Site) -> bool:
        """Whether the config says that this layer is not quantized."""
        return any(each in name and f".{each}." in f".{name}." for name in site.names for each in _skip_list(site))

    def scheme_name(self, site: Site) -> Hashable:
        """A value that is equal for sites which the config treats alike."""
        return self.is_excluded(site)

    def select(self, model: nn.Module, sites: list[Site]) -> list[Site]:
        """The sites that are quantized, going by the config alone."""
        head = None if sites and sites[0].settings.get("lm_head") else model.get_output_embeddings()
        return [site for site in packable(sites, head) if not (self.is_excluded(site) or _transformers_skips(site))]

    def stock_fault_with_experts(self, settings: Settings) -> str | None:
        """What transformers' own quantizer is known to get wrong about experts, as the end of a sentence."""
        return None

    def around_stock(self) -> AbstractContextManager[None]:
        """A context for the call in which transformers' own quantizer prepares a model."""
        return nullcontext()

    # Laying out, decoding and changing a matrix

    def stored_shape(self, stored: Stored, settings: Settings) -> tuple[int, int] | None:
        """The (outputs, inputs) that a layer's tensors stand for, or None if it has no codes."""
        codes = stored.get("weight")
        return (codes.shape[0], codes.shape[-1]) if codes is not None and is_one_byte(codes) else None

    @abstractmethod
    def describe(self, parts: Parts, site: Site) -> Any:
        """Take the layer's tensors from `parts`, the codes first. Returns their `Coding`, if `decode` uses one."""

    def layout(self, site: Site, stored: Stored | None) -> Packing:
        """Check a layer's tensors and lay them end to end. Without `stored`, it has those that the config implies."""
        parts = Parts(site.names[0], stored, site.experts)
        if stored and self.is_excluded(site):
            parts.refuse(min(stored), "belongs to a quantized layer, but the config excludes that layer")
        coding = self.describe(parts, site)
        parts.carry_zeros("bias", "the model's layer has no bias")  # AutoGPTQ wrote one for every layer.
        return Packing(self, parts.finish(), (site.outputs, site.inputs), coding, tuple(parts.read_suffixes))

    def decode(
        self, packing: Packing, tensors: Tensors, outputs: range, inputs: range, device: torch.device | None = None
    ) -> Tensor:
        """A (len(outputs), len(inputs)) window of the matrix, on `device` or else on that of its tensors."""
        return packing.coding.window(tensors, outputs, inputs, device)

    def recoder(self, packing: Packing, tensors: Tensors) -> Recoder:
        """What adds a change to the matrix, and keeps it in this format."""
        return CodingRecoder(packing.coding, tensors)

    def read(self, request: Request) -> nn.Parameter | None:
        """Start to read this rank's shard of a weight, and return the parameter that holds it.

        With None, transformers loads the full weight, and it is sharded afterwards.
        """
        packing = request.empty.packing
        shard = request.reader.copy(packing.in_files(request.stored), torch.uint8, request.placement)
        return packing.sharded_weight(shard)

    # Quantizing, for a format that `quantizes_on_load`

    def encode(self, matrix: Tensor, settings: Settings) -> dict[str, Tensor]:
        """The tensors, by suffix, that store an (outputs, inputs) matrix. The inverse of `decode`."""
        raise NotCoveredError(f"quantizing to {self.name}")

    def grain(self, inputs: int, settings: Settings) -> int:
        """The number of consecutive values that are quantized together. A matrix can be encoded in such runs."""
        return inputs

    def settings_for_runs(self, runs: Iterable[Tensor], settings: Settings) -> Settings:
        """The settings with which `encode` treats a run as part of the matrix that has all these `runs`."""
        return settings

    def fixed_entries(self, shape: tuple[int, int], dtype: torch.dtype, settings: Settings) -> dict[str, Tensor]:
        """The tensors that a matrix has beside those of its `layout`. Their sizes depend on no value."""
        return {}

    # Layers that the format's own library provides

    has_own_layers = False
    suffixes: tuple[str, ...] = ()
    """The keys that such a layer saves beside `weight`."""
    takes_plain_weight = True
    """Whether the layer runs on what FSDP gives it: a plain tensor of the same bytes, in any dtype and padded."""

    def is_packed(self, holder: Tensor | nn.Module) -> bool:
        """Whether a weight, or a linear layer's weight, holds this format's bytes."""
        packing = getattr(holder, "__dict__", {}).get("packing")
        return isinstance(packing, Packing) and packing.format is self

    def owns(self, parameter: Tensor) -> bool:
        """Whether this is one of the format's weights, quantized or still waiting for its values."""
        return self.is_packed(parameter)

    def decoders(self, module: nn.Module) -> Mapping[str, Decoder]:
        """A decoder for each of the module's own parameters that the library has quantized, by name."""
        return {}

    def as_matmul(self, layer: nn.Module, input: Tensor) -> tuple[Decoder, torch.dtype] | None:
        """A decoder and a dtype with which a plain matmul can replace the layer's forward pass on `input`.

        The result is then cast to the input's dtype. None if it cannot, or if the layer is not of this format.
        """
        return None

    def scales(self, holder: Tensor | nn.Module) -> Scales | None:
        """Where a weight or layer keeps its scales, if they lie outside the weight and are large enough to shard."""
        return None

    def prepare(self, layer: nn.Module, plain_weight: bool) -> None:
        """Ready a layer for an engine that gathers and frees its weight, or replaces it with a `plain_weight`."""
        return None

    def as_weight(self, layer: nn.Module, plain: nn.Parameter) -> nn.Parameter:
        """Wrap a plain weight in the library's class, which the layer would otherwise do in every forward pass."""
        return plain

    def entries(self, layer: nn.Module, scales: Tensor | None) -> dict[str, Tensor]:
        """The tensors that a checkpoint needs beside the layer's weight, by suffix, given its full scales."""
        return {}

    def restore(self, layer: nn.Module, entries: Mapping[str, Tensor]) -> None:
        """Give the layer the tensors that `entries` returned."""
        return None
