"""A model's packed layers, and the keys that they have in a state dict."""

from collections.abc import Iterator

from torch import Tensor, nn

from quantshard.core.format import Format, format_of


def prepare_layers(model: nn.Module) -> None:
    for _, layer, found in packed_layers(model):
        found.prepare(layer, plain_weight=False)


def packed_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, Format]]:
    """Each layer with a packed weight, after the prefix of its keys in a state dict."""
    for path, module in model.named_modules(remove_duplicate=False):
        if found := format_of(module):
            yield key_prefix(path), module, found


def scale_keys(prefix: str, of: Format) -> list[str]:
    return [prefix + suffix for suffix in of.suffixes]


def scale_entries(prefix: str, layer: nn.Module, of: Format, scales: Tensor | None) -> dict[str, Tensor]:
    return {prefix + key: value.detach().to("cpu", copy=True) for key, value in of.entries(layer, scales).items()}


def key_prefix(path: str) -> str:
    """FSDP and activation checkpointing put wrappers in a module's path, but not in its keys."""
    return "".join(f"{part}." for part in path.split(".") if part and not part.endswith("_wrapped_module"))
