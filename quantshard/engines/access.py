"""Reads and rewrites sharded parameters, before or after any engine has taken them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import Tensor
from torch.nn import Module

from quantshard.core.engine import Engine
from quantshard.core.format import packed_layers, scale_entries
from quantshard.core.parameter import is_share, make_whole, read, share_in
from quantshard.core.share import Share, assemble
from quantshard.core.weights import cut_rank0s, scale_tensors, with_scales
from quantshard.engines import zero3_partitions
from quantshard.engines.fsdp1 import FSDP1
from quantshard.engines.fsdp2 import FSDP2
from quantshard.engines.zero3 import ZERO3

ENGINES: tuple[Engine, ...] = (ZERO3, FSDP1, FSDP2)


def is_sharded(tensor: object) -> bool:
    """Whether reading the tensor's values would take the other ranks."""
    return is_share(tensor) or any(engine.holds(tensor) for engine in ENGINES)


def is_released(tensor: object) -> bool:
    """The same, without FSDP2's tensors, which torch itself gathers for a state dict."""
    return is_share(tensor) or ZERO3.holds(tensor)


def read_whole(tensor: Tensor) -> Tensor:
    """A tensor's values, leaving it as sharded as it was. A collective, if it is sharded."""
    return next(read_all({"a tensor": tensor}, None))


def read_all(tensors: Mapping[str, Tensor], purpose: str | None) -> Iterator[Tensor]:
    """`read_whole` of each, with one collective per bucket of small ones. Anything but a tensor passes through."""
    shares = [share_in(tensor) or zero3_partitions.as_share(name, tensor) for name, tensor in tensors.items()]
    wholes = assemble(filter(None, shares), purpose)
    for tensor, share in zip(tensors.values(), shares, strict=True):
        if share:
            yield next(wholes).to(tensor.dtype)
        elif engine := next((engine for engine in ENGINES if engine.holds(tensor)), None):
            yield engine.gather(tensor)
        else:
            yield read(tensor.data) if isinstance(tensor, Tensor) else tensor


def read_scale_entries(
    model: Module, keep: bool, prefixes: Mapping[str, str] | None = None, purpose: str | None = None
) -> dict[str, Tensor]:
    """What a checkpoint needs beside the packed weights. Empty without `keep`.

    `prefixes` picks layers, and gives each the prefix of its entries.
    """
    layers = [entry for entry in packed_layers(model) if prefixes is None or entry[0] in prefixes]
    places = {prefix: found.scales(layer) for prefix, layer, found in layers}
    stored = {
        f"{prefix}weight's scales": scales and (scales.in_engine.words if scales.in_engine else scales.tensor)
        for prefix, scales in places.items()
    }
    entries = {}
    for (prefix, layer, found), whole in zip(layers, read_all(stored, purpose), strict=True):
        if (scales := places[prefix]) and scales.in_engine:
            whole = scales.in_engine.decode(whole)
        elif scales and hasattr(layer.weight, "ds_scales") and is_released(layer.weight):
            layer.weight.all_gather()  # A DeepSpeed that has our diff shows the scales only with their weight.
            whole = scales.tensor
            layer.weight.partition()
        if keep:
            entries.update(scale_entries(prefixes[prefix] if prefixes else prefix, layer, found, whole))
    return entries


@contextmanager
def editable(module: Module) -> Iterator[None]:
    """Inside the block `module`'s parameters are whole, and may be changed or replaced. It takes all ranks."""
    with ExitStack() as stack:
        for layer in list(module.modules()):
            for name, parameter in layer._parameters.items():
                if share := share_in(parameter):
                    stack.enter_context(_editing_share(layer, name, share))
                elif zero3_partitions.is_partitioned(parameter):
                    stack.enter_context(zero3_partitions.editing(layer, name))
        yield


@contextmanager
def _editing_share(layer: Module, name: str, share: Share) -> Iterator[None]:
    former = layer._parameters[name]
    cuts_scales = any(map(is_share, scale_tensors([former])))
    make_whole(with_scales([former]), None)
    try:
        yield
    finally:
        cut_rank0s(layer._parameters[name], share.group, cuts_scales, share.name)
        layer._parameters[name].engine_attribute = former.engine_attribute
