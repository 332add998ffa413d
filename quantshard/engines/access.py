"""Reads and rewrites sharded parameters, before or after any engine has taken them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from quantshard import core
from quantshard.core.parameter import read
from quantshard.engines import fsdp1, fsdp2, partitions, zero3

ENGINES: tuple[core.Engine, ...] = (zero3.ZERO3, fsdp1.FSDP1, fsdp2.FSDP2)


def is_sharded(tensor: object) -> bool:
    """Whether reading the tensor's values would take the other ranks."""
    return core.is_share(tensor) or any(engine.holds(tensor) for engine in ENGINES)


def is_released(tensor: object) -> bool:
    """The same, without FSDP2's tensors, which torch itself gathers for a state dict."""
    return core.is_share(tensor) or zero3.ZERO3.holds(tensor)


def read_all(tensors: Mapping[str, Tensor], purpose: str | None) -> Iterator[Tensor]:
    """The values of each, which stays as sharded as it was. One collective serves a bucket of small ones."""
    shares = [core.share_in(tensor) or partitions.as_share(name, tensor) for name, tensor in tensors.items()]
    wholes = core.assemble(filter(None, shares), purpose)
    for tensor, share in zip(tensors.values(), shares, strict=True):
        if share:
            yield next(wholes).to(tensor.dtype)
        elif engine := next((engine for engine in ENGINES if engine.holds(tensor)), None):
            yield engine.gather(tensor)
        else:
            yield read(tensor.data) if isinstance(tensor, Tensor) else tensor


def read_scale_entries(layers: list[core.PackedLayer], keep: bool, purpose: str | None = None) -> dict[str, Tensor]:
    """What a checkpoint needs beside these layers' weights. Empty without `keep`."""
    places = {f"{layer.weight_key}'s scales": layer.format.scales(layer.module) for layer in layers}
    wholes = read_all({name: scales and scales.stored for name, scales in places.items()}, purpose)
    entries = {}
    for layer, scales, whole in zip(layers, places.values(), wholes, strict=True):
        if keep:
            entries.update(layer.scale_entries(scales and scales.decode(whole)))
    return entries


@contextmanager
def editable(module: nn.Module) -> Iterator[None]:
    """Inside the block `module`'s parameters are whole, and may be changed or replaced. It takes all ranks."""
    with ExitStack() as stack:
        for layer in list(module.modules()):
            for name, parameter in layer._parameters.items():
                if core.is_share(parameter):
                    stack.callback(
                        lambda cut, at, key: cut(at[key]), core.lend(parameter, None), layer._parameters, name
                    )
                elif partitions.is_partitioned(parameter):
                    stack.enter_context(partitions.editing(layer, name))
        yield
