"""Finds each of the model's parameters among a checkpoint's tensors, and puts a changed one back in the same form.

So the result has the base's keys, and opens wherever the base does.
"""

import copy
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantshard import core
from quantshard.core import ranges
from quantshard.errors import CommandError
from quantshard.loading import expert_keys
from quantshard.loading.model_keys import ModelKeys
from quantshard.merging import lazy
from quantshard.merging.lazy import Value

Values = dict[str, Value]


@dataclass(frozen=True)
class Layout:
    stored: Values
    """By the result's keys, if nothing changes."""
    parameters: Values
    """By the model's keys."""
    store: Callable[[Values], Values]
    """From the one to the other."""


def plain(key: str, target: str, value: Value, is_flipped: bool = False) -> Layout:
    turn: Callable[[Value], Value] = lazy.flipped if is_flipped else lambda each: each
    return Layout({key: value}, {target: turn(value)}, lambda parameters: {key: turn(parameters[target])})


def find(names: ModelKeys, tensors: Mapping[str, Value]) -> Iterator[Layout]:
    """What the model does not know has a layout without parameters."""
    rest, converted = dict(tensors), defaultdict[str, Values](dict)
    # A checkpoint without its model's head may get one, and transformers 4 then needs the prefix on all other keys.
    prefix = f"{names.model.base_model_prefix}."
    is_bare = all(prefix + key in names.empty or names.target(key).key not in names.empty for key in tensors)
    for stack in expert_keys.per_expert(names, tensors):
        yield _per_expert(names, stack, rest)
    for key, value in rest.items():
        target, converter, _ = names.target(key)
        if target not in names.empty:
            yield Layout({key: value}, {}, dict)
        elif converter is None:
            yield plain(target if is_bare and target == prefix + key else key, target, value)
        elif expert_keys.is_transposing(converter.operations):
            is_flipped = expert_keys.flips(converter.operations[0], value.shape, names.empty[target].shape)
            yield plain(key, target, value, is_flipped)
        else:
            converted[target][key] = value
    yield from (_converted(names, target, sources) for target, sources in converted.items())


def _per_expert(names: ModelKeys, stack: expert_keys.PerExpert, rest: Values) -> Layout:
    from transformers import CONFIG_MAPPING

    stack.require_all()
    (outputs, inputs), experts = stack.outputs_and_inputs, range(stack.shape[0])
    spans = list(ranges.pieces(range(outputs), outputs // stack.count))
    keys = [[f"{stack.stem}.{expert}.{name}.weight" for name in stack.projections] for expert in experts]
    stored = {key: rest.pop(key) for row in keys for key in row if key in rest}
    for key in (key for row in keys for key in row):
        if key not in stored or stored[key].shape != (len(spans[0]), inputs) or core.is_narrow(stored[key]):
            raise CommandError(f"the base has no {key} of shape {(len(spans[0]), inputs)} that can be read")
    turn: Callable[[Value], lazy.Lazy] = lazy.flipped if core.has_inputs_first(stack.module) else lazy.of
    value = turn(lazy.stacked([lazy.joined([lazy.of(stored[key]) for key in row]) for row in keys]))
    # Only a quantized Llama 4 is read expert by expert. A type that transformers lacks has code of its own.
    if names.target(keys[0][0]).converter is None and names.model.config.model_type in CONFIG_MAPPING:
        return plain(stack.key, stack.key, value)

    def store(parameters: Values) -> Values:
        whole = turn(parameters[stack.key])
        return {key: lazy.part(whole, e, span) for e in experts for key, span in zip(keys[e], spans, strict=True)}

    return Layout(stored, {stack.key: value}, store)


def _converted(names: ModelKeys, target: str, sources: Values) -> Layout:
    """transformers splits, joins or reorders these tensors, and so they are made whole, one group at a time."""
    from transformers.core_model_loading import dot_natural_key, revert_weight_conversion

    def convert(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(names.target(next(iter(tensors))).converter)
        for key in sorted(tensors, key=dot_natural_key):
            converter.add_tensor(target, key, converter.source_patterns[names.target(key).source], tensors[key])
        made = converter.convert(target, model=names.model, config=names.model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}

    revert = functools.partial(revert_weight_conversion, names.model)
    return Layout(sources, _deferred(convert, sources), lambda parameters: _deferred(revert, parameters))


_Function = Callable[[dict[str, Tensor]], dict[str, Tensor]]
_one_at_a_time = threading.RLock()


@functools.lru_cache(maxsize=3)  # A group before and after its edits, and the one that other threads are finishing.
def _made(make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    return make()


def _deferred(function: _Function, inputs: Values) -> Values:
    def make() -> dict[str, Tensor]:
        return function({key: lazy.whole(value) for key, value in inputs.items()})

    def read(key: str, *block: Any) -> Tensor:
        with _one_at_a_time:
            whole = _made(make)[key]
        return lazy.of(whole).read(*block)

    empty = function({key: torch.empty(each.shape, dtype=each.dtype, device="meta") for key, each in inputs.items()})
    if any(each.ndim not in (2, 3) for each in empty.values()):  # Biases and kernels, which are small.
        return dict(make())
    return {key: lazy.Lazy(tuple(each.shape), each.dtype, functools.partial(read, key)) for key, each in empty.items()}
