"""Reads and rewrites sharded parameters, before or after any engine has taken them."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from quantshard.distributed import all_gather, as_bytes, full_tensor, is_shard, local_shard
from quantshard.engines.fsdp import common, fsdp2
from quantshard.engines.sharding import unshard
from quantshard.engines.zero3 import partitions
from quantshard.engines.zero3.engine import ZERO3
from quantshard.formats import Scales
from quantshard.nn import QuantizedWeight


def is_any_configured() -> bool:
    """Whether this process is set up to load models for ZeRO-3 or FSDP."""
    return ZERO3.is_configured() or common.FSDP.is_configured()


def is_sharded(tensor: object) -> bool:
    """Whether reading the tensor's values needs the other ranks. Every DTensor counts."""
    return is_released(tensor) or fsdp2.is_dtensor(tensor)


def is_released(tensor: object) -> bool:
    """Whether this is a shard from a load, or a ZeRO-3 parameter that is not gathered.

    Unlike `is_sharded` it leaves out DTensors, which torch itself gathers for a state dict.
    """
    return is_shard(tensor) or partitions.is_not_gathered(tensor)


def read_all(tensors: Mapping[str, Tensor], purpose: str | None) -> Iterator[Tensor]:
    """Yield the full values of each tensor, which itself stays sharded. All ranks call this.

    Small tensors are all-gathered together. `purpose` names the operation in a barrier before that; None skips it.
    """
    shards = [local_shard(tensor) or partitions.as_shard(name, tensor) for name, tensor in tensors.items()]
    gathered = all_gather(filter(None, shards), purpose)
    for tensor, shard in zip(tensors.values(), shards, strict=True):
        if shard:
            yield next(gathered).to(tensor.dtype)
        elif partitions.is_not_gathered(tensor):
            yield partitions.gather(tensor)
        elif fsdp2.is_dtensor(tensor):
            yield tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
        else:
            yield full_tensor(tensor.data) if isinstance(tensor, Tensor) else tensor


def read_scale_entries(layers: list[QuantizedWeight], keep: bool, purpose: str | None = None) -> dict[str, Tensor]:
    """All-gather the scales that a checkpoint stores beside these weights, by key.

    All ranks call this. A rank that passes `keep=False` takes part, and gets an empty dictionary.
    """
    layers = [layer for layer in layers if layer.scale_keys]
    all_scales = {f"{layer.key}'s scales": layer.format.scales(layer.module) for layer in layers}
    gathered = read_all({name: scales and scales.stored for name, scales in all_scales.items()}, purpose)
    entries = {}
    for layer, scales, full in zip(layers, all_scales.values(), gathered, strict=True):
        if keep:
            entries.update(layer.scale_entries(scales and scales.decode(full)))
    return entries


def read_quantized(weight: QuantizedWeight, device: torch.device, purpose: str) -> Callable[[torch.dtype], Tensor]:
    """All-gather a quantized weight and its scales, and return what dequantizes that copy. All ranks call this."""
    decoder: Any = weight.decoder
    scales = Scales(decoder.state, "absmax") if hasattr(decoder, "state") else None
    data, *others = read_all({"codes": weight.tensor, **({"scales": scales.stored} if scales else {})}, purpose)
    if scales:
        state = SimpleNamespace(**vars(decoder.state) | {"absmax": scales.decode(others[0]).to(device)})
        decoder = decoder._replace(state=state)
    return functools.partial(decoder.dequantize, as_bytes(data.to(device))[: decoder.nbytes])


@contextmanager
def editable(module: nn.Module) -> Iterator[None]:
    """Inside the block `module`'s parameters are unsharded, and may be changed or replaced. All ranks enter it."""
    with ExitStack() as stack:
        for layer in list(module.modules()):
            for name, parameter in layer._parameters.items():
                if is_shard(parameter):
                    stack.callback(
                        lambda reshard, table, key: reshard(table[key]),
                        unshard(parameter, None),
                        layer._parameters,
                        name,
                    )
                elif partitions.is_partitioned(parameter):
                    stack.enter_context(partitions.editing(layer, name))
        yield
