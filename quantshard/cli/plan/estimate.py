"""A load's memory on each rank, on transformers 5. The constants come from the 7B runs in docs/benchmarks.md."""

from dataclasses import dataclass

from quantshard.cli.plan.footprint import Footprint
from quantshard.cli.plan.setup import GIB, Zero3Config
from quantshard.engines.fsdp import fsdp2

_STAGING = 0.07 * GIB
_ZERO3_BUFFERS = 0.05 * GIB
_HOST_PER_RANK = 0.22 * GIB


@dataclass(frozen=True)
class LoadEstimate:
    """A rank's bytes: on the GPU at the load's `peak`, `held` there afterwards, and added in `host` memory."""

    peak: float
    held: float
    shard: float
    """This rank's shard of the weights, on the GPU or offloaded."""
    host: float = _HOST_PER_RANK


def _fsdp2_padding(model: Footprint, gpus: int) -> float:
    """The bytes that FSDP2 adds to unquantized stacks of experts, which it shards by expert."""
    return sum(fsdp2.padding(size, experts, gpus) for experts, size in model.float_stacks)


def stock(model: Footprint, engine: str, gpus: int) -> LoadEstimate | str:
    """The load without quantshard, or the reason why it fails."""
    settings, full = model.quantization, model.packed + model.scales + model.floats
    if model.format_name:
        return LoadEstimate(full, full, full)
    if engine == "fsdp1" and settings.storage != settings.dtype:
        return "FSDP1 needs the storage dtype to be the model's dtype"
    floats = model.floats + (_fsdp2_padding(model, gpus) if engine == "fsdp2" else 0)
    held = (model.packed + floats) / gpus + model.scales
    peak = full + model.largest_source
    if engine == "zero3":
        held += _ZERO3_BUFFERS + (model.packed if settings.bits == 8 else 0)
    elif engine == "fsdp2" and settings.storage == "uint8":
        held = model.packed + model.scales + floats / gpus
    elif engine == "fsdp2":
        peak = max(peak, full + model.packed / gpus + floats / gpus)  # The originals outlive the sharding.
    return LoadEstimate(max(peak, held), held, held)


def patched(model: Footprint, engine: str, gpus: int, zero3: Zero3Config) -> LoadEstimate:
    """The load with quantshard."""
    padding = _fsdp2_padding(model, gpus) if engine == "fsdp2" and not model.experts_quantized else 0
    shard = (model.patched_bytes + padding) / gpus
    offloaded = shard if zero3.offload_param else 0
    held = shard - offloaded
    peak = held + _STAGING
    if engine == "zero3":
        held += _ZERO3_BUFFERS + zero3.secondary_partition(model.patched_bytes)
    elif engine == "fsdp1":
        peak = max(peak, held + model.largest_unit * (2 - 1 / gpus))  # One unit, all-gathered and then flattened.
    return LoadEstimate(max(peak, held), held, shard, _HOST_PER_RANK + offloaded)
