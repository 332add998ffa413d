"""Finds the smallest changes that make a job fit.

Each is planned in full, so one that would be refused is never named. A knob is a list of ever larger changes to one
setting, such as ever smaller batch sizes.
"""

import bisect
import contextlib
import functools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantshard.cli.plan import ENGINES
from quantshard.cli.plan.planner import Planner
from quantshard.cli.plan.setup import Setup
from quantshard.errors import CommandError
from quantshard.patching import requirements

_SHORTEST_SEQ_LEN = 256
_OFFLOADING = (
    {"offload_optimizer": {"device": "cpu"}},
    {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}},
)
_LEAN_ZERO3 = {"stage3_max_live_parameters": 10**8, "stage3_max_reuse_distance": 0}


@dataclass(frozen=True)
class Change:
    """A change to a set-up: command-line `options` by their field names, and keys of `zero_optimization`."""

    options: dict[str, Any]
    deepspeed: dict[str, Any]

    @property
    def arguments(self) -> list[str]:
        """The words to add to the command. A flag has no value."""
        pairs = ((f"--{name.replace('_', '-')}", value) for name, value in self.options.items())
        return [str(word) for pair in pairs for word in pair if word is not True]

    @property
    def text(self) -> str:
        settings = [f'"{name}": {json.dumps(value)}' for name, value in self.deepspeed.items()]
        return " ".join([*self.arguments, ", ".join(settings)]).strip()

    def then(self, other: "Change") -> "Change":
        """This change followed by `other`."""
        return Change(self.options | other.options, self.deepspeed | other.deepspeed)

    def apply(self, setup: Setup) -> Setup:
        zero3 = {name: bool(value) if name.startswith("offload") else value for name, value in self.deepspeed.items()}
        values = self.options | {"zero3": replace(setup.job.zero3, **zero3)}
        parts = vars(setup).values()
        return Setup(
            *(replace(part, **{name: values[name] for name in vars(part) if name in values}) for part in parts)
        )


def _option(**options: Any) -> Change:
    return Change(options, {})


_NOTHING = Change({}, {})


def _halves(value: int, least: int) -> list[int]:
    """Half of `value`, a quarter, and so on down to `least`."""
    return [value >> times for times in range(1, value.bit_length()) if value >> times >= least]


class _Search:
    """Tries changes on one set-up."""

    def __init__(self, planner: Planner, setup: Setup) -> None:
        self._planner, self._setup = planner, setup

    def peak(self, change: Change) -> float:
        """The job's peak after the change, which is infinite if the change is refused."""
        try:
            return self._planner.peak(change.apply(self._setup))
        except CommandError:
            return math.inf

    def fits(self, change: Change) -> bool:
        return self.peak(change) <= self._setup.room

    def smallest(self, knob: Sequence[Change]) -> Change | None:
        """The knob's first change that makes the job fit, if any does."""
        return knob[bisect.bisect_left(knob, True, key=self.fits)] if knob and self.fits(knob[-1]) else None

    def together(self, knobs: Sequence[Sequence[Change]]) -> Change | None:
        """Turn one knob after another until the job fits, and then turn each back as far as it can go."""
        turned, lowest = dict[int, Change](), self.peak(_NOTHING)

        def combined(index: int, step: Change) -> Change:
            return functools.reduce(Change.then, {**turned, index: step}.values())

        for index, knob in enumerate(knobs):
            if knob and (new := self.peak(combined(index, knob[-1]))) <= lowest:
                lowest, turned[index] = new, knob[-1]
                if self.fits(combined(index, knob[-1])):
                    break
        else:
            return None
        for index in reversed(list(turned)):
            steps = [_NOTHING, *knobs[index]]
            turned[index] = steps[bisect.bisect_left([combined(index, step) for step in steps], True, key=self.fits)]
        return functools.reduce(Change.then, turned.values())


def _sequence_parallel_knob(planner: Planner, setup: Setup) -> list[Change]:
    """Each larger group of the GPUs that the model and the engine allow."""
    gpus, knob = setup.cluster.gpus, []
    for size in range(setup.job.sequence_parallel + 1, min(gpus, setup.job.seq_len // _SHORTEST_SEQ_LEN) + 1):
        if gpus % size == 0:
            with contextlib.suppress(CommandError):
                planner.check((change := _option(sequence_parallel=size)).apply(setup))
                knob.append(change)
    return knob


def _harmless_knobs(planner: Planner, setup: Setup) -> Iterator[Sequence[Change]]:
    """The knobs that leave the adapter and the texts alone: first those that also leave the weights alone."""
    job, model = setup.job, planner.footprint(setup)
    if not job.checkpointing:
        yield [_option(checkpointing=True)]
    if job.loss == "full" and model.is_causal_lm:
        yield [_option(loss="chunked")]
    yield [_option(batch_size=size) for size in range(job.batch_size - 1, 0, -1)]
    if setup.cluster.engine == "zero3":
        if model.quantization.storage != "uint8" and not model.is_prequantized:
            yield [_option(storage="uint8")]
        yield [Change({}, {name: min(size, getattr(job.zero3, name)) for name, size in _LEAN_ZERO3.items()})]
        yield [Change({}, {"zero_hpz_partition_size": 1})]
    yield _sequence_parallel_knob(planner, setup)
    if not job.activation_offloading:
        yield [_option(activation_offloading=True)]
    if not (model.is_prequantized or model.format_name):
        yield [_option(bits=4)] if model.quantization.bits == 8 else []
        yield [_option(double_quant=True)] if not model.quantization.double_quant else []
    if model.experts and not (model.is_prequantized or model.quantization.quantize_experts):
        yield [_option(quantize_experts=True)]


def changes_that_fit(planner: Planner, setup: Setup) -> list[Change]:
    """Each change that is enough alone. If none of the harmless ones is, also one combination of changes."""
    job, search, gpus = setup.job, _Search(planner, setup), planner.fewest_gpus(setup)
    has_fsdp2 = requirements.is_installed(requirements.FSDP2_TORCH)
    engines = [
        [_option(engine=engine)]
        for engine in ENGINES
        if job.deepspeed is None and engine != setup.cluster.engine and (has_fsdp2 or engine != "fsdp2")
    ]
    harmless = list(_harmless_knobs(planner, setup))
    costly = [
        [_option(lora_rank=rank) for rank in _halves(job.lora_rank, 4)],
        [_option(lora_targets="attention")],
        [_option(seq_len=length) for length in _halves(job.seq_len, _SHORTEST_SEQ_LEN)],
    ]
    found = list(filter(None, map(search.smallest, [*harmless, *engines])))
    found = found or list(filter(None, [search.together(harmless)]))
    found += filter(None, map(search.smallest, costly))
    several = None if found else search.together([*harmless, *costly])
    if not (found or several or gpus):
        more = [_option(gpus=setup.cluster.gpus * times) for times in range(2, 65)]
        several = search.together([*harmless, more, *costly])
    offloading = search.smallest([Change({}, each) for each in _OFFLOADING if setup.cluster.engine == "zero3"])
    return [change for change in (gpus and _option(gpus=gpus), *found, several, offloading) if change]
