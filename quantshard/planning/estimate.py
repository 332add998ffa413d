"""Per-rank memory on transformers 5, stock and patched. The constants come from the 7B runs in docs/benchmarks.md."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

from quantshard.planning.footprint import Footprint

GIB = 2**30

_STAGING = 0.07 * GIB
_ZERO3_BUFFERS = 0.05 * GIB
HOST_PER_RANK = 0.22 * GIB
_MOST_GPUS = 4096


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


def stock(model: Footprint, engine: str, gpus: int) -> Estimate | str:
    """An estimate, or why this set-up does not run."""
    settings, whole = model.quantization, model.packed + model.scales + model.floats
    if model.format_name:
        return Estimate(whole, whole)
    if engine == "fsdp1" and settings.storage != settings.dtype:
        return "FSDP1 needs the storage dtype to be the model's dtype"
    held = (model.packed + model.floats) / gpus + model.scales
    peak = whole + model.largest_source
    if engine == "zero3":
        held += _ZERO3_BUFFERS + (model.packed if settings.bits == 8 else 0)
    elif engine == "fsdp2" and settings.storage == "uint8":
        held = model.packed + model.scales + model.floats / gpus
    elif engine == "fsdp2":
        peak = max(peak, whole + model.packed / gpus + model.floats / gpus)  # The originals outlive the sharding.
    return Estimate(max(peak, held), held)


def patched(model: Footprint, engine: str, gpus: int) -> Estimate:
    held = model.patched_bytes / gpus
    peak = held + _STAGING
    if engine == "zero3":
        held += _ZERO3_BUFFERS
    elif engine == "fsdp1":
        peak = max(peak, held + model.largest_unit * (2 - 1 / gpus))  # One unit, assembled and then flattened.
    return Estimate(max(peak, held), held)


def fewest_gpus(fits: Callable[[int], bool]) -> int | None:
    """None if no number of GPUs is enough. With very many, padding may outgrow what they save."""
    enough = next((2**power for power in range(_MOST_GPUS.bit_length()) if fits(2**power)), None)
    return enough and bisect.bisect_left(range(enough), True, lo=enough // 2 + 1, key=fits)
