"""A format that needs no library of its own: its layers are `PackedLinear`s, and it only describes their tensors."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantshard.core.format import Format, Opened
from quantshard.core.packing import Decode, Packing, Parts, Stored
from quantshard.core.reader import Request

Settings = Mapping[str, Any]
UNUSED_TENSORS = "_unused_tensors"
"""A module's attribute for its tensors among `LayerFormat.unused`, which are kept to be saved again."""


class NotCoveredError(Exception):
    """This variant of a format must be loaded the stock way. The message, if any, names it."""


class Site(NamedTuple):
    """A linear layer or an expert's projection, as a config sees it."""

    names: Sequence[str]
    """Its path in the checkpoint, and in the model."""
    outputs: int
    inputs: int
    settings: Settings
    experts: int | None = None
    """How many such matrices each of its tensors has, if they are fused."""


def is_plain_linear(module: Any) -> bool:
    """Other subclasses, such as routers, compute something else. Falcon's only adds its bias apart."""
    is_linear = isinstance(module, nn.Linear)
    return is_linear and (type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear")


def is_narrow(tensor: Any) -> bool:
    return bool(tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool)


def stack_names(path: str, name: str) -> tuple[str, str]:
    """A config may name a stack of experts, or the layers that each expert once had."""
    return f"{path}.{name}", f"{path}.0.{name.removeprefix('gate_')}"


def linear_sites(model: nn.Module, settings: Settings) -> list[Site]:
    layers = [(path, module) for path, module in model.named_modules() if is_plain_linear(module)]
    return [Site((path,), layer.out_features, layer.in_features, settings) for path, layer in layers]


class LayerFormat(Format):
    method: str
    """The config's `quant_method`."""
    marks: tuple[str, ...]
    """Suffixes that only a packed layer has."""
    unused: tuple[str, ...] = ()
    """Suffixes of small tensors outside the linear layers, which only quantized activations would use."""
    packs_while_loading = False
    """Whether it can be made from a 16-bit checkpoint."""

    @abstractmethod
    def describe(self, parts: Parts, site: Site) -> Decode:
        """Take the layer's tensors from `parts`, the codes first, and say how they decode."""

    @abstractmethod
    def bits(self, settings: Settings) -> int:
        """Of its narrowest codes."""

    def check(self, settings: Settings) -> None:
        """Refuse unknown settings, and raise `NotCoveredError` for a known variant that `describe` cannot decode."""
        return None

    def stock_fault_with_experts(self, settings: Settings) -> str | None:
        """What a stock load is known to get wrong about experts, in a layout that must be left to it."""
        return None

    def around_stock(self) -> AbstractContextManager[None]:
        """For the block in which transformers' own quantizer prepares a model."""
        return nullcontext()

    def is_excluded(self, site: Site) -> bool:
        """Whether the config says that this layer is not quantized."""
        patterns = site.settings.get("modules_to_not_convert") or site.settings.get("ignored_layers") or ()
        return any(each in name and f".{each}." in f".{name}." for name in site.names for each in patterns)

    def scheme_name(self, site: Site) -> Hashable:
        """Equal for sites that the config treats alike."""
        return self.is_excluded(site)

    def is_quantized(self, stored: Stored) -> bool:
        return any(suffix in self.marks or is_narrow(tensor) for suffix, tensor in stored.items())

    def expected(self, model: nn.Module, sites: list[Site]) -> list[Site]:
        """Those of a model's layers that are quantized, where no checkpoint tells."""
        head = None if sites and sites[0].settings.get("lm_head") else model.get_output_embeddings()
        return [site for site in sites if not (self.is_excluded(site) or model.get_submodule(site.names[-1]) is head)]

    def packs_stack(self, model: nn.Module, site: Site) -> bool:
        """Whether a stack of experts is quantized, where no checkpoint tells."""
        return not self.is_excluded(site)

    def packing(self, site: Site, stored: Stored | None) -> Packing[Decode]:
        parts = Parts(site.names[0], stored, site.experts)
        if stored and self.is_excluded(site):
            parts.refuse(min(stored), "belongs to a quantized layer, but the config excludes that layer")
        decode = self.describe(parts, site)
        parts.carry_zeros("bias", "the model's layer has no bias")  # AutoGPTQ wrote one for every layer.
        return Packing(self.name, parts.finish(), decode, tuple(parts.followed))

    def stored_shape(self, stored: Stored, settings: Settings) -> tuple[int, int] | None:
        """The outputs and inputs that a layer's codes stand for. None if it has no codes."""
        codes = stored.get("weight")
        return (codes.shape[0], codes.shape[-1]) if codes is not None and is_narrow(codes) else None

    def open(self, names: Sequence[str], stored: Stored, settings: Settings) -> Opened | None:
        shape = self.stored_shape(stored, settings)
        return None if shape is None else self.open_site(Site(names, *shape, settings), stored)

    def open_site(self, site: Site, stored: Stored) -> Opened:
        """With fused experts, a window takes one expert's slices of the tensors."""
        coding: Any = self.packing(site, stored).decode
        return Opened((site.outputs, site.inputs), coding.window)

    def pack(self, packing: Packing[object], stored: Stored, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The whole of what `read` gives a share of."""
        return packing.join(stored).to(device)

    def read(self, request: Request) -> nn.Parameter:
        packing = request.empty.packing
        return packing.sharded_weight(request.reader.copy(packing.in_files(request.stored), torch.uint8))

    def handles(self, settings: Settings) -> bool:
        return bool(settings.get("quant_method") == self.method)

    def is_packed(self, holder: Tensor | nn.Module) -> bool:
        packing = getattr(holder, "__dict__", {}).get("packing")
        return isinstance(packing, Packing) and packing.format_name == self.name

    def owns(self, parameter: Tensor) -> bool:
        return self.is_packed(parameter)

    def footprint(self, shape: torch.Size, settings: Settings) -> tuple[float, float]:
        return self.packing(Site([""], shape[0], shape[1], settings), None).nbytes, 0
