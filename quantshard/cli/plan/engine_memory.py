"""The bytes that each engine has gathered at each stage of a step."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn

from quantshard.cli.plan.activations import EMBEDDING, HEAD, LOSS, Stage, stages
from quantshard.cli.plan.adapted_model import AdaptedModel
from quantshard.cli.plan.job import Zero3
from quantshard.engines import units
from quantshard.nn import quantized_weights


class Gathered(NamedTuple):
    held: float
    buffers: float
    """What the engine keeps beside that, while the stage runs."""
    buffers_at_start: float
    """The same, while the weights are copied out of the collective's buffer."""


def _modules(model: AdaptedModel) -> dict[int | str, nn.Module]:
    ends = {EMBEDDING: model.model.get_input_embeddings(), HEAD: model.model.get_output_embeddings() or nn.Module()}
    return dict([*ends.items(), (LOSS, nn.Module()), *enumerate(model.layers)])


def _outside_layers(model: AdaptedModel) -> set[nn.Parameter]:
    layers = [*model.layers, *units.layers(model.model)]
    return set(model.model.parameters()).difference(*(each.parameters() for each in layers))


def fsdp1(model: AdaptedModel) -> dict[Stage, Gathered]:
    """The root unit stays. A layer is gathered in place."""
    root, sizes = model.bytes_of(_outside_layers(model)), [model.bytes_of(each.parameters()) for each in model.layers]
    own = {stage: sizes[stage.place] if isinstance(stage.place, int) else 0 for stage in stages(len(sizes))}
    return {stage: Gathered(root + size, 0, 0) for stage, size in own.items()}


def _fsdp2_padding(parameters: Iterable[nn.Parameter], model: AdaptedModel, gpus: int) -> float:
    """It shards by rows, and a stack that is not packed has only one for each expert."""
    stacks = (each for each in parameters if each.ndim == 3 and not model.is_packed(each))
    return sum(model.size(each).bytes * (-len(each) % gpus) / len(each) for each in stacks)


def fsdp2(model: AdaptedModel, gpus: int) -> dict[Stage, Gathered]:
    """As accelerate wraps it. Forward keeps a unit's buffer until the next has been copied; backward prefetches."""
    parameters = {place: set(module.parameters()) for place, module in _modules(model).items()}
    tied = parameters[EMBEDDING] & parameters[HEAD]
    root = model.bytes_of(_outside_layers(model) - parameters[EMBEDDING] - parameters[HEAD] | tied)
    by_place = {
        place: model.bytes_of(own - tied) + _fsdp2_padding(own, model, gpus) for place, own in parameters.items()
    }
    order = [stage for stage in stages(len(model.layers)) if stage.place != LOSS]
    sizes = [by_place[stage.place] for stage in order]
    result, buffer = {}, model.bytes_of(tied)
    for stage, own, after in zip(order, sizes, [*sizes[1:], 0], strict=True):
        if stage.is_backward:
            result[stage] = Gathered(root + own, after, 0 if stage.place == HEAD else own)
        else:  # What is tied gathers nothing, and so leaves the buffer before it.
            result[stage] = Gathered(root + own, own or buffer, buffer + own)
            buffer = own or buffer
    head = result[Stage(HEAD, False)]  # It is not released before backward.
    return result | {
        Stage(LOSS, False): head._replace(buffers_at_start=0),
        Stage(LOSS, True): Gathered(head.held, 0, 0),
    }


@dataclass(frozen=True)
class _Fetch:
    """One call of ZeRO-3's coordinator."""

    stage: Stage
    parameters: Sequence[nn.Parameter]
    bucket: int


def with_sizes(config: Zero3, hidden: int) -> Zero3:
    """What Trainer makes of "auto"."""
    auto = {
        "reduce_bucket_size": hidden**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden**2),
        "stage3_param_persistence_threshold": 10 * hidden,
    }
    return replace(config, **{name: size for name, size in auto.items() if getattr(config, name) is None})  # type: ignore[arg-type]


def _fetches(model: AdaptedModel, config: Zero3, stage: Stage, module: nn.Module) -> Iterator[_Fetch]:
    """A layer is one unit if it is within the limit, as in `zero3_units.choose`."""
    bucket, parameters = config.stage3_prefetch_bucket_size or 0, list(module.parameters())
    elements = sum(model.size(each).elements for each in parameters)
    stacks = sum(model.size(each.tensor).elements for each in quantized_weights(module) if each.is_stack)
    if not parameters:
        yield from [_Fetch(stage, [], 0)] if stage.place == LOSS else []
    elif next(module.children(), None) is None:
        yield _Fetch(stage, parameters, bucket)
    elif elements - stacks <= (config.stage3_max_live_parameters or elements):
        yield _Fetch(stage, parameters, bucket and max(bucket * len(list(module.modules())), 2 * elements))
    else:
        own = [_Fetch(stage, list(module.parameters(recurse=False)), bucket)]
        parts = [each for child in module.children() for each in _fetches(model, config, stage, child)]
        yield from own + (parts[::-1] if stage.is_backward else parts)


def zero3(model: AdaptedModel, config: Zero3) -> dict[Stage, Gathered]:
    """Follows the coordinator through a step: what it fetches, prefetches, and keeps for a use that is near."""
    modules, order = _modules(model), stages(len(model.layers))
    fetches = [each for stage in order for each in _fetches(model, config, stage, modules[stage.place])]
    threshold = config.stage3_param_persistence_threshold or 0
    persistent = {each for each in model.model.parameters() if model.size(each).elements <= threshold}
    coordinator = _Coordinator(
        model, config, [[p for p in each.parameters if p not in persistent] for each in fetches]
    )
    result, resident = dict.fromkeys(order, Gathered(0, 0, 0)), model.bytes_of(persistent)
    for step, fetch in enumerate(fetches):
        copied, earlier = coordinator.fetch(step, fetch.bucket), result[fetch.stage]
        held = max(earlier.held, resident + model.bytes_of(coordinator.live))
        result[fetch.stage] = Gathered(held, 0, max(earlier.buffers_at_start, copied))
        coordinator.release(step)
    return result


class _Coordinator:
    def __init__(self, model: AdaptedModel, config: Zero3, steps: list[list[nn.Parameter]]) -> None:
        self._model, self._config, self._steps = model, config, steps
        self._queue = [(step, each) for step, parameters in enumerate(steps) for each in parameters]
        self._ends = list(itertools.accumulate(map(len, steps)))
        self._passed = list(itertools.accumulate(map(self._elements, steps), initial=0))
        self._next = 0
        self._in_flight: list[set[nn.Parameter]] = []
        """What each collective brings."""
        self.live: dict[nn.Parameter, int] = {}
        """With the last step that each is wanted for."""

    def _elements(self, parameters: Iterable[nn.Parameter]) -> int:
        return sum(self._model.size(each).elements for each in parameters)

    def _gather(self, wanted: list[tuple[int, nn.Parameter]]) -> float:
        """In as many collectives as `zero3_coordinator` makes of them. Returns the new bytes."""
        by_step = defaultdict[int, set[nn.Parameter]](set)
        for step, parameter in wanted:
            if parameter not in self.live:
                by_step[step].add(parameter)
            self.live[parameter] = max(step, self.live.get(parameter, step))
        new = set[nn.Parameter]().union(*by_step.values())
        self._in_flight += by_step.values() if len(by_step) > 2 else [new] * bool(new)
        return self._model.bytes_of(new)

    def fetch(self, step: int, bucket: int) -> float:
        """Returns how much more is alive for a moment: a collective's tensors are copied out, unless it has one."""
        own = self._steps[step]
        self._gather([(step, each) for each in own])
        copies = [self._model.bytes_of(each) for each in self._in_flight if len(each) > 1 and not each.isdisjoint(own)]
        self._in_flight = [each for each in self._in_flight if each.isdisjoint(own)]
        first = self._next = max(self._next, self._ends[step])
        room = min(bucket, self._config.stage3_max_live_parameters - self._elements(self.live))
        while room > 0 and self._next < len(self._queue):
            parameter = self._queue[self._next][1]
            room -= 0 if parameter in self.live else self._model.size(parameter).elements
            self._next += 1
        return max(copies, default=0) - self._gather(self._queue[first : self._next])

    def release(self, step: int) -> None:
        config, own = self._config, set(self._steps[step])
        distance, between = self._distance_to_next_use(step, own)
        room = config.stage3_max_live_parameters - self._elements(self.live.keys() - own | between)
        for parameter in reversed(self._steps[step]):
            has_room = room > 0 and distance < math.inf and config.stage3_prefetch_bucket_size
            room -= self._elements([parameter])
            if not (has_room or self.live[parameter] > step or distance < config.stage3_max_reuse_distance):
                del self.live[parameter]

    def _distance_to_next_use(self, step: int, own: set[nn.Parameter]) -> tuple[float, set[nn.Parameter]]:
        """With what is used on the way. It is infinite if it is too far to matter."""
        limit = max(self._config.stage3_max_reuse_distance, 2 * self._config.stage3_max_live_parameters)
        for later in range(step + 1, len(self._steps)):
            if not own.isdisjoint(self._steps[later]):
                return self._passed[later] - self._passed[step], set().union(*self._steps[step + 1 : later])
            if self._passed[later] - self._passed[step + 1] > limit:
                break
        return math.inf, set()
