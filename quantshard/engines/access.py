"""Reads and rewrites sharded parameters, before or after any engine has taken them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from quantshard import core
from quantshard.engines import fsdp1, fsdp2, zero3, zero3_partitions

ENGINES: tuple[core.Engine, ...] = (zero3.ZERO3, fsdp1.FSDP1, fsdp2.FSDP2)


def is_sharded(tensor: object) -> bool:
    """Whether reading the tensor's values would take the other ranks."""
    return core.is_share(tensor) or any(engine.holds(tensor) for engine in ENGINES)


def is_released(tensor: object) -> bool:
    """The same, without FSDP2's tensors, which torch itself gathers for a state dict."""
    return core.is_share(tensor) or zero3.ZERO3.holds(tensor)


def read_all(tensors: Mapping[str, Tensor], purpose: str | None) -> Iterator[Tensor]:
    """The values of each, which stays as sharded as it was. One collective serves a bucket of small ones."""
    shares = [core.share_in(tensor) or zero3_partitions.as_share(name, tensor) for name, tensor in tensors.items()]
    wholes = core.assemble(filter(None, shares), purpose)
    for tensor, share in zip(tensors.values(), shares, strict=True):
        if share:
            yield next(wholes).to(tensor.dtype)
        elif engine := next((engine for engine in ENGINES if engine.holds(tensor)), None):
            yield engine.gather(tensor)
        else:
            yield tensor.data if isinstance(tensor, Tensor) else tensor


def read_scale_entries(
    model: nn.Module, keep: bool, prefixes: Mapping[str, str] | None = None, purpose: str | None = None
) -> dict[str, Tensor]:
    """What a checkpoint needs beside the packed weights. Empty without `keep`.

    `prefixes` picks layers, and gives each the prefix of its entries.
    """
    layers = [entry for entry in core.packed_layers(model) if prefixes is None or entry[0] in prefixes]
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
            entries.update(core.scale_entries(prefixes[prefix] if prefixes else prefix, layer, found, whole))
    return entries


@contextmanager
def editable(module: nn.Module) -> Iterator[None]:
    """Inside the block `module`'s parameters are whole, and may be changed or replaced. It takes all ranks."""
    with ExitStack() as stack:
        for layer in list(module.modules()):
            for name, parameter in layer._parameters.items():
                if core.is_share(parameter):
                    stack.callback(_take_back, layer, name, parameter.engine_attribute, core.lend(parameter, None))
                elif zero3_partitions.is_partitioned(parameter):
                    stack.enter_context(zero3_partitions.editing(layer, name))
        yield


def _take_back(layer: nn.Module, name: str, engine_attribute: object, cut_again: Callable[[Tensor], None]) -> None:
    cut_again(layer._parameters[name])
    layer._parameters[name].engine_attribute = engine_attribute
