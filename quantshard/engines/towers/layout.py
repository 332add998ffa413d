"""Finds a multimodal model's towers from its structure: they are what lies beside its language model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from quantshard.engines import units

_MEDIA = "vision|visual|image|video|audio|speech"
_FOR_TEXT = re.compile(r"(^|_)(head|score|classifier|decoder|text|language)(_|$)")


@dataclass(frozen=True)
class Layout:
    """Where a multimodal model's parts are."""

    model: nn.Module
    """The outermost module whose config has separate parts for text or media."""
    path: list[nn.Module]
    """The modules from `model` down to the language model."""
    towers: list[nn.Module]
    """The encoders, and the projectors that lead from them to the language model."""
    inside_layers: str
    """The name of a module for media inside the language model's layers, such as cross-attention, or nothing."""

    def modules(self) -> list[nn.Module]:
        """The towers and all modules inside them."""
        return list(nn.ModuleList(self.towers).modules())[1:]

    def parameters(self) -> list[nn.Parameter]:
        """The towers' parameters, and loose ones above the language model, such as a separator for image rows."""
        owners = [*self.path[:-1], *self.modules()]
        return list(dict.fromkeys(each for owner in owners for each in owner._parameters.values() if each is not None))


def find(root: nn.Module) -> Layout | None:
    """The layout of the multimodal model in `root`, if there is one."""
    if (model := next(filter(_is_multimodal, root.modules()), None)) is None:
        return None
    try:
        embedding = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    name = next((name for name, module in model.named_modules() if module is embedding), "")
    above = [model.get_submodule(".".join(name.split(".")[:depth])) for depth in range(name.count(".") + 1)]
    path = [each for each in above if any(isinstance(part, nn.ModuleList) for part in each.modules())]
    if not (name and path):
        return None
    beside = [
        child
        for parent in path[:-1]
        for key, child in parent.named_children()
        if child not in path and (re.search(_MEDIA, key) or not _FOR_TEXT.search(key))
    ]
    nested = list(_named_for_media(path[-1]))
    text = set(embedding.parameters())
    towers = [each for each in (*beside, *nested) if (own := set(each.parameters())) and own.isdisjoint(text)]
    inside = (
        key
        for layer in units.layers(path[-1])
        if not any(layer in tower.modules() for tower in nested)
        for key, _ in layer.named_modules(prefix=type(layer).__name__)
        if re.search(f"{_MEDIA}|cross_att", key.partition(".")[2])
    )
    return Layout(model, path, towers, next(inside, "")) if towers else None


def _is_multimodal(module: nn.Module) -> bool:
    """Whether this is a transformers model whose config has an entry such as `vision_config` or `text_config`."""
    config = vars(module).get("config") if hasattr(type(module), "get_input_embeddings") else None
    entries = getattr(config, "__dict__", {})
    return any(
        value is not None and re.fullmatch(f".*({_MEDIA}|text).*_config", key) for key, value in entries.items()
    )


def _named_for_media(module: nn.Module) -> Iterator[nn.Module]:
    """The towers of a model that keeps them in its language model, outside the layers."""
    for key, child in module.named_children():
        if re.search(_MEDIA, key):
            yield child
        elif not isinstance(child, nn.ModuleList):
            yield from _named_for_media(child)
