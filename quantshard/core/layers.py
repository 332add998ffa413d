"""A model's packed layers, and the keys that they have in a state dict."""

from typing import NamedTuple

from torch import Tensor, nn

from quantshard.core.format import Format, format_of


class PackedLayer(NamedTuple):
    prefix: str
    module: nn.Module
    format: Format

    @property
    def weight_key(self) -> str:
        return f"{self.prefix}weight"

    @property
    def scale_keys(self) -> list[str]:
        return [self.prefix + suffix for suffix in self.format.suffixes]

    def scale_entries(self, scales: Tensor | None) -> dict[str, Tensor]:
        entries = self.format.entries(self.module, scales)
        return {self.prefix + suffix: value.detach().to("cpu", copy=True) for suffix, value in entries.items()}


def packed_layers(model: nn.Module) -> list[PackedLayer]:
    modules = model.named_modules(remove_duplicate=False)
    return [PackedLayer(key_prefix(path), module, found) for path, module in modules if (found := format_of(module))]


def prepare_layers(model: nn.Module) -> None:
    for layer in packed_layers(model):
        layer.format.prepare(layer.module, plain_weight=False)


def key_prefix(path: str) -> str:
    """FSDP and activation checkpointing put wrappers in a module's path, but not in its keys."""
    return "".join(f"{part}." for part in path.split(".") if part and not part.endswith("_wrapped_module"))
