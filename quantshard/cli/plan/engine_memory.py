"""The bytes that each engine has gathered at each stage of a step."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from quantshard.cli.plan.activations import EMBEDDING, HEAD, LOSS, Stage, stages
from quantshard.cli.plan.adapted_model import AdaptedModel
from quantshard.cli.plan.setup import Zero3Config
from quantshard.engines import units
from quantshard.engines.fsdp.fsdp2 import padding
from quantshard.engines.zero3 import rules


class Gathered(NamedTuple):
    """The bytes that an engine has on one GPU during a stage, beyond its shards."""

    held: float
    """The unsharded weights."""
    buffers: float
    """The all-gather buffers that are alive while the stage computes."""
    buffers_at_start: float
    """The all-gather buffers that are alive before that, while the weights are copied out of them."""


def _modules(model: AdaptedModel) -> dict[int | str, nn.Module]:
    """The module at each place of a `Stage`."""
    ends = {EMBEDDING: model.model.get_input_embeddings(), HEAD: model.model.get_output_embeddings() or nn.Module()}
    return dict([*ends.items(), (LOSS, nn.Module()), *enumerate(model.layers)])


def _outside_layers(model: AdaptedModel) -> set[nn.Parameter]:
    """The parameters that belong to no layer, such as the embeddings and the final norm."""
    layers = [*model.layers, *units.layers(model.model)]
    return set(model.model.parameters()).difference(*(each.parameters() for each in layers))


def fsdp1(model: AdaptedModel) -> dict[Stage, Gathered]:
    """FSDP1. The root unit stays gathered, and a layer is all-gathered in place, with no buffer."""
    root, sizes = model.bytes_of(_outside_layers(model)), [model.bytes_of(each.parameters()) for each in model.layers]
    own = {stage: sizes[stage.place] if isinstance(stage.place, int) else 0 for stage in stages(len(sizes))}
    return {stage: Gathered(root + size, 0, 0) for stage, size in own.items()}


def head_outside_fsdp2(model: AdaptedModel) -> float:
    """The bytes of an untied head. The chunked loss never calls the head, and so gathers a copy of its own."""
    modules = _modules(model)
    return model.bytes_of(set(modules[HEAD].parameters()).difference(modules[EMBEDDING].parameters()))


def fsdp2(model: AdaptedModel, gpus: int, loss: str) -> dict[Stage, Gathered]:
    """FSDP2, as accelerate applies it.

    The forward pass keeps a unit's all-gather buffer until the next unit has been copied out. The backward pass
    prefetches one unit, and so ends with the embedding.
    """
    parameters = {place: set(module.parameters()) for place, module in _modules(model).items()}
    tied = parameters[EMBEDDING] & parameters[HEAD]
    root = model.bytes_of(_outside_layers(model) - parameters[EMBEDDING] - parameters[HEAD] | tied)
    # A stack of experts that is not packed has only one row for each expert, so its padding can be large.
    stacks = {each for each in model.nbytes if each.ndim == 3 and each not in model.packed}
    by_place = {
        place: model.bytes_of(own - tied) + sum(padding(model.nbytes[each], len(each), gpus) for each in own & stacks)
        for place, own in parameters.items()
    }
    if loss == "chunked":
        by_place[HEAD] = 0
    order = [stage for stage in stages(len(model.layers)) if stage.place != LOSS]
    sizes = [by_place[stage.place] for stage in order]
    result, buffer = {}, model.bytes_of(tied)
    for stage, own, after in zip(order, sizes, [*sizes[1:], by_place[EMBEDDING]], strict=True):
        if stage.is_backward:
            result[stage] = Gathered(root + own, after, 0 if stage.place == HEAD else own)
        else:  # A tied module gathers nothing, so the previous buffer stays.
            result[stage] = Gathered(root + own, own or buffer, buffer + own)
            buffer = own or buffer
    head = result[Stage(HEAD, False)]  # The head is not resharded before backward.
    if loss == "chunked":
        head = head._replace(held=head.held + head_outside_fsdp2(model))
    return result | {
        Stage(LOSS, False): head._replace(buffers_at_start=0),
        Stage(LOSS, True): Gathered(head.held, 0, 0),
    }


def zero3_units(model: AdaptedModel, config: Zero3Config) -> list[nn.Module]:
    """The modules that ZeRO-3 will gather as one."""
    return rules.choose_units(model.model, config.stage3_max_live_parameters, model.numel.__getitem__)


def zero3(model: AdaptedModel, config: Zero3Config, loss: str) -> dict[Stage, Gathered]:
    """ZeRO-3, by following DeepSpeed's coordinator through a step. `config` must have no "auto" left."""
    modules, order, unit_modules = _modules(model), stages(len(model.layers)), set(zero3_units(model, config))
    bucket, threshold = config.stage3_prefetch_bucket_size or 0, config.stage3_param_persistence_threshold or 0
    persistent = {each for each in model.model.parameters() if model.numel[each] <= threshold}
    if loss == "chunked":  # It reads the head's weight from outside, so DeepSpeed keeps that for the whole step.
        persistent.update(modules[HEAD].parameters())

    def fetches_in(module: nn.Module, is_backward: bool) -> Iterator[tuple[list[nn.Parameter], int]]:
        """Each call of the coordinator for a module: the parameters that it needs, and how far it prefetches."""
        parameters = list(module.parameters())
        if module in unit_modules:
            yield parameters, rules.prefetch_size(bucket, len(list(module.modules())), model.numel_of(parameters))
        elif parameters:
            if not isinstance(module, units.CONTAINERS):  # Those are never called.
                yield list(module.parameters(recurse=False)), bucket
            inner = [each for child in module.children() for each in fetches_in(child, is_backward)]
            yield from reversed(inner) if is_backward else inner

    # Backward ends by prefetching the embedding. Gathering by module gets there when the activations are gone.
    last = [Stage(EMBEDDING, True)] * (modules.get(0) in unit_modules)
    fetches = [
        (stage, [each for each in parameters if each not in persistent], prefetch)
        for stage in order + last
        for parameters, prefetch in (
            [([], 0)] if stage.place == LOSS else fetches_in(modules[stage.place], stage.is_backward)
        )
    ]
    coordinator = _Coordinator(model, config, [parameters for _, parameters, _ in fetches])
    result, resident = dict.fromkeys(order, Gathered(0, 0, 0)), model.bytes_of(persistent)
    for step, (stage, _, prefetch) in enumerate(itertools.takewhile(lambda each: each[0] in result, fetches)):
        copied, earlier = coordinator.fetch(step, prefetch), result[stage]
        held = max(earlier.held, resident + model.bytes_of(coordinator.live))
        result[stage] = Gathered(held, 0, max(earlier.buffers_at_start, copied))
        coordinator.release(step)
    return result


class _Coordinator:
    """A model of DeepSpeed's `PartitionedParameterCoordinator`. `steps` has the parameters that each fetch needs."""

    def __init__(self, model: AdaptedModel, config: Zero3Config, steps: list[list[nn.Parameter]]) -> None:
        self._model, self._config, self._steps = model, config, steps
        self._queue = [(step, each) for step, parameters in enumerate(steps) for each in parameters]
        self._ends = list(itertools.accumulate(map(len, steps)))
        self._next = 0
        """The position in the queue that prefetching has reached."""
        self._in_flight: list[set[nn.Parameter]] = []
        """The parameters of each all-gather that has not been waited for."""
        self.live: dict[nn.Parameter, int] = {}
        """The gathered parameters, each with the last step that it was fetched for."""

    @property
    def _room(self) -> int:
        return self._config.stage3_max_live_parameters - self._model.numel_of(self.live)

    def _gather(self, wanted: list[tuple[int, nn.Parameter]]) -> float:
        """Start to all-gather the (step, parameter) pairs that are not live, and return their bytes."""
        by_step = defaultdict[int, set[nn.Parameter]](set)
        for step, parameter in wanted:
            if parameter not in self.live:
                by_step[step].add(parameter)
            self.live[parameter] = max(step, self.live.get(parameter, step))
        self._in_flight += rules.all_gathers(list(by_step.values()))
        return sum(map(self._model.bytes_of, by_step.values()))

    def fetch(self, step: int, prefetch: int) -> float:
        """Gather a step's parameters, and prefetch. Returns the bytes beyond `live` that are alive while it waits.

        An all-gather of several tensors is copied out of its buffer, and so briefly exists twice.
        """
        own = self._steps[step]
        self._gather([(step, each) for each in own])
        copies = [self._model.bytes_of(each) for each in self._in_flight if len(each) > 1 and not each.isdisjoint(own)]
        self._in_flight = [each for each in self._in_flight if each.isdisjoint(own)]
        first = self._next = max(self._next, self._ends[step])
        room = min(prefetch, self._room)
        while room > 0 and self._next < len(self._queue):
            parameter = self._queue[self._next][1]
            room -= 0 if parameter in self.live else self._model.numel[parameter]
            self._next += 1
        return max(copies, default=0) - self._gather(self._queue[first : self._next])

    def release(self, step: int) -> None:
        """Free a step's parameters, except those that are prefetched, used again soon, or that there is room for."""
        own, later = self._steps[step], self._steps[step + 1 :]
        if not own or self._is_reused_soon(own, later):
            return
        upcoming = itertools.chain.from_iterable(later if self._config.stage3_prefetch_bucket_size else ())
        numel = self._model.numel.__getitem__
        kept = rules.kept_until_next_use(own, self._room, upcoming, numel, lambda each: each not in self.live)
        for parameter in set(own).difference(kept):
            if self.live[parameter] <= step:
                del self.live[parameter]

    def _is_reused_soon(self, own: list[nn.Parameter], later: list[list[nn.Parameter]]) -> bool:
        """Whether one of the `later` steps needs `own` again within DeepSpeed's `stage3_max_reuse_distance`."""
        distances = itertools.accumulate(map(self._model.numel_of, later), initial=self._model.numel_of(own))
        near = itertools.takewhile(lambda distance: distance < self._config.stage3_max_reuse_distance, distances)
        return not set(own).isdisjoint(each for step, _ in zip(later, near, strict=False) for each in step)
