"""Per-rank memory on transformers 5, stock and patched. The constants come from the 7B runs in docs/benchmarks.md."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

from quantshard.cli.plan.footprint import Footprint
from quantshard.cli.plan.job import Zero3

GIB = 2**30

_STAGING = 0.07 * GIB
_ZERO3_BUFFERS = 0.05 * GIB
_HOST_PER_RANK = 0.22 * GIB
_MOST_GPUS = 4096
USABLE = 0.9
"""The part of a GPU that a peak may take. torch's allocator needs the rest, as docs/benchmarks.md shows."""


@dataclass(frozen=True)
class Cluster:
    engine: str
    gpus: int
    gpus_per_node: int
    gpu_memory: float


@dataclass(frozen=True)
class Estimate:
    """In bytes."""

    peak: float
    held: float
    share: float
    """What a step starts from: this rank's part of the weights, on the GPU or offloaded."""
    host: float = _HOST_PER_RANK


def _fsdp2_padding(model: Footprint, gpus: int) -> float:
    """FSDP2 shards a stack by its experts, and pads their number to a multiple of the ranks."""
    return sum(size * (-experts % gpus) / experts for experts, size in model.float_stacks)


def stock(model: Footprint, engine: str, gpus: int) -> Estimate | str:
    """An estimate, or why this set-up does not run."""
    settings, whole = model.quantization, model.packed + model.scales + model.floats
    if model.format_name:
        return Estimate(whole, whole, whole)
    if engine == "fsdp1" and settings.storage != settings.dtype:
        return "FSDP1 needs the storage dtype to be the model's dtype"
    floats = model.floats + (_fsdp2_padding(model, gpus) if engine == "fsdp2" else 0)
    held = (model.packed + floats) / gpus + model.scales
    peak = whole + model.largest_source
    if engine == "zero3":
        held += _ZERO3_BUFFERS + (model.packed if settings.bits == 8 else 0)
    elif engine == "fsdp2" and settings.storage == "uint8":
        held = model.packed + model.scales + floats / gpus
    elif engine == "fsdp2":
        peak = max(peak, whole + model.packed / gpus + floats / gpus)  # The originals outlive the sharding.
    return Estimate(max(peak, held), held, held)


def patched(model: Footprint, engine: str, gpus: int, zero3: Zero3) -> Estimate:
    padding = _fsdp2_padding(model, gpus) if engine == "fsdp2" and not model.experts_quantized else 0
    share = (model.patched_bytes + padding) / gpus
    offloaded = share if zero3.offload_param else 0
    held = share - offloaded
    peak = held + _STAGING
    if engine == "zero3":
        held += _ZERO3_BUFFERS + zero3.secondary_partition(model.patched_bytes)
    elif engine == "fsdp1":
        peak = max(peak, held + model.largest_unit * (2 - 1 / gpus))  # One unit, assembled and then flattened.
    return Estimate(max(peak, held), held, share, _HOST_PER_RANK + offloaded)


def fewest_gpus(fits: Callable[[int], bool]) -> int | None:
    """None if no number of GPUs is enough. With very many, padding may outgrow what they save."""
    enough = next((2**power for power in range(_MOST_GPUS.bit_length()) if fits(2**power)), None)
    return enough and bisect.bisect_left(range(enough), True, lo=enough // 2 + 1, key=fits)
