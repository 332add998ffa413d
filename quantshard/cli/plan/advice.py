"""The smallest changes that make a job fit. Each is planned in full, so one that would be refused is never named."""

import bisect
import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantshard.cli.plan import ENGINES
from quantshard.cli.plan.planner import Planner, Setup
from quantshard.errors import CommandError
from quantshard.patching import requirements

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


_NOTHING = Change([], {}, lambda setup: setup)


def _option(part: str, name: str, value: Any) -> Change:
    arguments = [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return Change(
        arguments, {}, lambda setup: replace(setup, **{part: replace(getattr(setup, part), **{name: value})})
    )


def _zero3(settings: dict[str, Any]) -> Change:
    def apply(setup: Setup) -> Setup:
        own = {name: bool(value) if name.startswith("offload") else value for name, value in settings.items()}
        return replace(setup, job=replace(setup.job, zero3=replace(setup.job.zero3, **own)))

    return Change([], settings, apply)


def _halves(value: int, least: int) -> list[int]:
    return [value >> times for times in range(1, value.bit_length()) if value >> times >= least]


def _same_training(planner: Planner, setup: Setup) -> Iterator[Sequence[Change]]:
    """Each entry is a knob: one thing to change, in ever larger steps."""
    job = setup.job
    if not job.checkpointing:
        yield [_option("job", "checkpointing", True)]
    yield [_option("job", "batch_size", size) for size in range(job.batch_size - 1, 0, -1)]
    if setup.cluster.engine == "zero3":
        if planner.footprint(setup).quantization.storage != "uint8" and not planner.footprint(setup).is_prequantized:
            yield [_option("quantization", "storage", "uint8")]
        yield [_zero3({name: min(size, getattr(job.zero3, name)) for name, size in _LEAN_ZERO3.items()})]
        yield [_zero3({"zero_hpz_partition_size": 1})]


def _other_engines(setup: Setup) -> Iterator[Sequence[Change]]:
    has_fsdp2 = requirements.satisfied(requirements.FSDP2_TORCH, requirements.installed_versions())
    for engine in ENGINES if setup.job.deepspeed is None else ():
        if engine != setup.cluster.engine and (has_fsdp2 or engine != "fsdp2"):
            yield [_option("cluster", "engine", engine)]


def _fewer_bits(planner: Planner, setup: Setup) -> Iterator[Sequence[Change]]:
    model = planner.footprint(setup)
    if not (model.is_prequantized or model.format_name):
        yield [_option("quantization", "bits", 4)] if model.quantization.bits == 8 else []
        yield [_option("quantization", "double_quant", True)] if not model.quantization.double_quant else []
    if model.experts and not (model.is_prequantized or model.quantization.quantize_experts):
        yield [_option("quantization", "quantize_experts", True)]


def _offloading(setup: Setup) -> Iterator[Sequence[Change]]:
    if setup.cluster.engine == "zero3":
        optimizer = {"offload_optimizer": {"device": "cpu"}}
        yield [_zero3(optimizer), _zero3({**optimizer, "offload_param": {"device": "cpu"}})]


def _less_training(setup: Setup) -> Iterator[Sequence[Change]]:
    job = setup.job
    yield [_option("job", "lora_rank", rank) for rank in _halves(job.lora_rank, 4)]
    yield [_option("job", "lora_targets", "attention")]
    yield [_option("job", "seq_len", length) for length in _halves(job.seq_len, _SHORTEST)]


class _Search:
    def __init__(self, planner: Planner, setup: Setup) -> None:
        self._planner, self._setup = planner, setup

    def peak(self, change: Change) -> float:
        try:
            return self._planner.peak(change.apply(self._setup))
        except CommandError:
            return math.inf

    def fits(self, change: Change) -> bool:
        return self.peak(change) <= self._setup.room

    def smallest(self, knob: Sequence[Change]) -> Change | None:
        return knob[bisect.bisect_left(knob, True, key=self.fits)] if knob and self.fits(knob[-1]) else None

    def together(self, knobs: Sequence[Sequence[Change]]) -> Change | None:
        """Turns one knob after the other until it fits, and then turns each back as far as it can."""
        turned, lowest = dict[int, Change](), self.peak(_NOTHING)

        def with_(index: int, step: Change) -> Change:
            return functools.reduce(Change.then, {**turned, index: step}.values())

        for index, knob in enumerate(knobs):
            if knob and (new := self.peak(with_(index, knob[-1]))) <= lowest:
                lowest, turned[index] = new, knob[-1]
                if self.fits(with_(index, knob[-1])):
                    break
        else:
            return None
        for index in reversed(list(turned)):
            steps = [_NOTHING, *knobs[index]]
            turned[index] = steps[bisect.bisect_left([with_(index, step) for step in steps], True, key=self.fits)]
        return functools.reduce(Change.then, turned.values())


def changes_that_fit(planner: Planner, setup: Setup) -> list[tuple[Change, Setup]]:
    """Each change that is enough alone. If none is but more GPUs or offloading, also a few that are together."""
    search, gpus = _Search(planner, setup), planner.fewest_gpus(setup)
    harmless, costly = [*_same_training(planner, setup), *_fewer_bits(planner, setup)], list(_less_training(setup))
    found = list(filter(None, map(search.smallest, [*harmless, *_other_engines(setup), *costly])))
    several = None if found else search.together([*harmless, *costly])
    if not (found or several or gpus):
        more = [_option("cluster", "gpus", setup.cluster.gpus * times) for times in range(2, 65)]
        several = search.together([*harmless, more, *costly])
    alone = [gpus and _option("cluster", "gpus", gpus), *found, several, *map(search.smallest, _offloading(setup))]
    return [(change, change.apply(setup)) for change in alone if change]
