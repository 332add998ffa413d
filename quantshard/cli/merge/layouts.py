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

from quantshard import ranges
from quantshard.checkpoint import is_one_byte
from quantshard.cli.merge import lazy
from quantshard.cli.merge.lazy import Value
from quantshard.errors import CommandError
from quantshard.mapping.key_map import KeyMap, is_transposing
from quantshard.mapping.stored_weights import StoredWeight, per_expert_stacks

Values = dict[str, Value]


@dataclass(frozen=True)
class Layout:
    stored: Values
    """By the result's keys, if nothing changes."""
    parameters: Values
    """By the model's keys."""
    store: Callable[[Values], Values]
    """From the one to the other."""


def plain(key: str, target: str, value: Value, transposed: bool = False) -> Layout:
    turn: Callable[[Value], Value] = lazy.flipped if transposed else lambda each: each
    return Layout({key: value}, {target: turn(value)}, lambda parameters: {key: turn(parameters[target])})


def find(names: KeyMap, tensors: Mapping[str, Value]) -> Iterator[Layout]:
    """What the model does not know has a layout without parameters."""
    rest, converted = dict(tensors), defaultdict[str, Values](dict)
    # A checkpoint without its model's head may get one, and transformers 4 then needs the prefix on all other keys.
    prefix = f"{names.model.base_model_prefix}."
    is_bare = all(prefix + key in names.empty or names.target(key).key not in names.empty for key in tensors)
    for stack in per_expert_stacks(names, tensors):
        yield _per_expert(names, stack, rest)
    for key, value in rest.items():
        target, converter, _ = names.target(key)
        if target not in names.empty:
            yield Layout({key: value}, {}, dict)
        elif converter is None:
            yield plain(target if is_bare and target == prefix + key else key, target, value)
        elif is_transposing(converter.operations):
            yield plain(key, target, value, names.transposes(key, value.shape))
        else:
            converted[target][key] = value
    yield from (_converted(names, target, sources) for target, sources in converted.items())


def _per_expert(names: KeyMap, stack: StoredWeight, rest: Values) -> Layout:
    from transformers import CONFIG_MAPPING

    stack.require_all()
    site, count = stack.site(stack.matrices[0], {}), len(stack.projections)
    stored = {matrix.key: rest.pop(matrix.key) for matrix in stack.matrices if matrix.key in rest}
    for key in (matrix.key for matrix in stack.matrices):
        if key not in stored or stored[key].shape != (site.outputs, site.inputs) or is_one_byte(stored[key]):
            raise CommandError(f"the base has no {key} of shape {(site.outputs, site.inputs)} that can be read")
    turn: Callable[[Value], lazy.Lazy] = lazy.flipped if stack.transposed else lazy.of
    matrices = list(map(lazy.of, stored.values()))
    value = turn(lazy.stacked([lazy.joined(matrices[at : at + count]) for at in range(0, len(matrices), count)]))
    # Only a quantized Llama 4 is read expert by expert. A type that transformers lacks has code of its own.
    if names.target(stack.matrices[0].key).converter is None and names.model.config.model_type in CONFIG_MAPPING:
        return plain(stack.key, stack.key, value)

    def store(parameters: Values) -> Values:
        full, spans = turn(parameters[stack.key]), list(ranges.pieces(range(site.outputs * count), site.outputs))
        return {key: lazy.part(full, number // count, spans[number % count]) for number, key in enumerate(stored)}

    return Layout(stored, {stack.key: value}, store)


def _converted(names: KeyMap, target: str, sources: Values) -> Layout:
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
