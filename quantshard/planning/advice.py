"""The smallest changes that make a job fit. Each is planned in full, so one that would be refused is never named."""

import bisect
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantshard import releases
from quantshard.planning import ENGINES, PlanError
from quantshard.planning.planner import Planner, Setup

_SHORTEST = 256
_LEAN_ZERO3 = {"stage3_max_live_parameters": 10**8, "stage3_max_reuse_distance": 0}


@dataclass(frozen=True)
class Change:
    arguments: list[str]
    """To add to the command."""
    deepspeed: dict[str, Any]
    """To set in `zero_optimization`."""
    apply: Callable[[Setup], Setup]

    @property
    def text(self) -> str:
        settings = [f'"{name}": {json.dumps(value)}' for name, value in self.deepspeed.items()]
        return " ".join([*self.arguments, ", ".join(settings)]).strip()

    def then(self, other: "Change") -> "Change":
        both = [*self.arguments, *other.arguments], self.deepspeed | other.deepspeed
        return Change(*both, lambda setup: other.apply(self.apply(setup)))


def _option(part: str, name: str, value: Any) -> Change:
    arguments = [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return Change(
        arguments, {}, lambda setup: replace(setup, **{part: replace(getattr(setup, part), **{name: value})})
    )


def _zero3(settings: dict[str, Any]) -> Change:
    def apply(setup: Setup) -> Setup:
        assert setup.job
        own = {name: bool(value) if name.startswith("offload") else value for name, value in settings.items()}
        return replace(setup, job=replace(setup.job, zero3=replace(setup.job.zero3, **own)))

    return Change([], settings, apply)


def _halves(value: int, least: int) -> list[int]:
    return [value >> times for times in range(1, value.bit_length()) if value >> times >= least]


def _same_training(planner: Planner, setup: Setup) -> Iterator[Sequence[Change]]:
    """Each entry is one thing to change, in ever larger steps."""
    job = setup.job
    assert job
    if not job.checkpointing:
        yield [_option("job", "checkpointing", True)]
    yield [_option("job", "batch_size", size) for size in range(job.batch_size - 1, 0, -1)]
    if setup.cluster.engine == "zero3":
        if planner.footprint(setup).quantization.storage != "uint8" and not planner.footprint(setup).is_prequantized:
            yield [_option("quantization", "storage", "uint8")]
        yield [_zero3({name: min(size, getattr(job.zero3, name)) for name, size in _LEAN_ZERO3.items()})]
        yield [_zero3({"zero_hpz_partition_size": 1})]


def _other_engines(setup: Setup) -> Iterator[Sequence[Change]]:
    assert setup.job
    has_fsdp2 = releases.satisfied(releases.FSDP2_TORCH, releases.installed_versions())
    for engine in ENGINES if setup.job.deepspeed is None else ():
        if engine != setup.cluster.engine and (has_fsdp2 or engine != "fsdp2"):
            yield [_option("cluster", "engine", engine)]


def _fewer_bits(planner: Planner, setup: Setup) -> Iterator[Sequence[Change]]:
    model = planner.footprint(setup)
    if not model.is_prequantized:
        yield [_option("quantization", "quantize_experts", True)] if model.experts else []
        if not model.format_name:
            yield [_option("quantization", *(("bits", 4) if model.quantization.bits == 8 else ("double_quant", True)))]


def _offloading(setup: Setup) -> Iterator[Sequence[Change]]:
    if setup.cluster.engine == "zero3":
        optimizer = {"offload_optimizer": {"device": "cpu"}}
        yield [_zero3(optimizer), _zero3({**optimizer, "offload_param": {"device": "cpu"}})]


def _less_training(setup: Setup) -> Iterator[Sequence[Change]]:
    job = setup.job
    assert job
    yield [_option("job", "lora_rank", rank) for rank in _halves(job.lora_rank, 4)]
    yield [_option("job", "lora_targets", "attention")]
    yield [_option("job", "seq_len", length) for length in _halves(job.seq_len, _SHORTEST)]


def changes_that_fit(planner: Planner, setup: Setup) -> list[tuple[Change, Setup]]:
    """Each change that is enough alone. If only more GPUs are, or nothing is, also a few that are together."""

    def peak(change: Change) -> float:
        try:
            return planner.peak(change.apply(setup))
        except PlanError:
            return float("inf")

    def fits(change: Change) -> bool:
        return peak(change) < float("inf") and planner.fits(change.apply(setup))

    def smallest(steps: Sequence[Change]) -> Change | None:
        return steps[bisect.bisect_left(steps, True, key=fits)] if steps and fits(steps[-1]) else None

    knobs = [*_same_training(planner, setup), *_fewer_bits(planner, setup), *_less_training(setup)]
    found = list(filter(None, map(smallest, [*knobs, *_other_engines(setup)])))
    if not found and (several := _together(list(filter(None, knobs)), peak, smallest, planner.peak(setup))):
        found.append(several)
    found += filter(None, map(smallest, _offloading(setup)))
    if gpus := planner.fewest_gpus(setup):
        found.insert(0, _option("cluster", "gpus", gpus))
    return [(change, change.apply(setup)) for change in found]


def _together(
    knobs: list[Sequence[Change]],
    peak: Callable[[Change], float],
    smallest: Callable[[Sequence[Change]], Change | None],
    lowest: float,
) -> Change | None:
    """Turns one knob after the other until it fits, and then turns each back as far as it can."""
    nothing, turned = Change([], {}, lambda setup: setup), dict[int, Change]()

    def with_(index: int, step: Change) -> Change:
        return functools.reduce(Change.then, {**turned, index: step}.values())

    for index, steps in enumerate(knobs):
        if (new := peak(with_(index, steps[-1]))) < lowest:
            lowest, turned[index] = new, steps[-1]
            if smallest([with_(index, steps[-1])]):
                break
    else:
        return None
    for index in reversed(list(turned)):
        turned[index] = next(step for step in (nothing, *knobs[index]) if smallest([with_(index, step)]))
    return functools.reduce(Change.then, turned.values())
