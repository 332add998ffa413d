"""Presents the base's tensors as the model's parameters, and turns merged parameters back into the base's tensors.

The merged checkpoint therefore has the base's keys, and loads wherever the base does.
"""

import copy
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers

from quantshard import ranges
from quantshard.checkpoint import is_one_byte
from quantshard.cli.merge import lazy
from quantshard.errors import CommandError
from quantshard.mapping.key_map import KeyMap, is_joining, is_transposing
from quantshard.mapping.stored_weights import StoredWeight, per_expert_stacks

Tensors = dict[str, lazy.AnyTensor]
_StateDict = dict[str, torch.Tensor]
_conversion_lock = threading.RLock()


class TensorGroup(NamedTuple):
    """Tensors of the checkpoint that load together, such as all the experts of a stack. Usually there is just one."""

    stored: Tensors
    """What to write if the adapter changes none of them, by the output's keys."""
    parameters: Tensors
    """The same values by the model's keys, in the model's shapes. Empty if the model has no place for them."""
    to_stored: Callable[[Tensors], Tensors]
    """Turns new values of `parameters` into new values of `stored`."""


def single(key: str, model_key: str, tensor: lazy.AnyTensor, transposed: bool = False) -> TensorGroup:
    """The group of one tensor that is one parameter."""
    orient = functools.partial(lazy.transpose_if, transposed)
    return TensorGroup({key: tensor}, {model_key: orient(tensor)}, lambda merged: {key: orient(merged[model_key])})


def groups(key_map: KeyMap, tensors: Tensors, stacks_experts: bool) -> Iterator[TensorGroup]:
    """Put each of a 16-bit checkpoint's tensors into a group.

    With `stacks_experts`, experts that transformers reads apart only if they are quantized are written as one stack.
    """
    remaining, converted = dict(tensors), defaultdict[str, Tensors](dict)
    # A checkpoint without a head may be given one, and transformers 4 then needs the prefix on all other keys.
    prefix = f"{key_map.model.base_model_prefix}."
    is_headless = all(prefix + key in key_map.empty or key_map.target(key).key not in key_map.empty for key in tensors)
    for stack in per_expert_stacks(key_map, tensors):
        yield _per_expert(key_map, stack, remaining, stacks_experts)
    for key, tensor in remaining.items():
        model_key, converter, _ = key_map.target(key)
        if model_key not in key_map.empty:
            yield TensorGroup({key: tensor}, {}, dict)
        elif converter is None:
            yield single(model_key if is_headless and model_key == prefix + key else key, model_key, tensor)
        elif is_transposing(converter.operations):
            yield single(key, model_key, tensor, key_map.transposes(key, tensor.shape))
        else:
            converted[model_key][key] = tensor
    for model_key, stored in converted.items():
        is_joined = len(stored) == 2 and is_joining(key_map.target(next(iter(stored))).converter)
        yield (_joined if is_joined else _converted)(key_map, model_key, stored)


def _per_expert(key_map: KeyMap, stack: StoredWeight, remaining: Tensors, may_stack: bool) -> TensorGroup:
    """The group of a stack that is stored as one matrix for each expert. Its tensors are removed from `remaining`."""
    stack.require_all()
    site, projections = stack.site(stack.matrices[0], {}), len(stack.projections)
    stored = {matrix.key: remaining.pop(matrix.key) for matrix in stack.matrices if matrix.key in remaining}
    for key in (matrix.key for matrix in stack.matrices):
        if key not in stored or stored[key].shape != (site.outputs, site.inputs) or is_one_byte(stored[key]):
            raise CommandError(f"the base has no {key} of shape {(site.outputs, site.inputs)} that can be read")
    parameter = lazy.transpose_if(stack.transposed, lazy.stack_experts(list(stored.values()), projections))
    # Without a converter, transformers reads single experts only for a quantized Llama 4, so the output is stacked.
    # A model type that transformers does not know has its own code, which expects them as they were.
    is_known_type = key_map.model.config.model_type in transformers.CONFIG_MAPPING
    if may_stack and is_known_type and key_map.target(stack.matrices[0].key).converter is None:
        return single(stack.key, stack.key, parameter)

    def to_stored(merged: Tensors) -> Tensors:
        matrices = lazy.split_experts(lazy.transpose_if(stack.transposed, merged[stack.key]), projections)
        return dict(zip(stored, matrices, strict=True))

    return TensorGroup(stored, {stack.key: parameter}, to_stored)


def _joined(key_map: KeyMap, model_key: str, stored: Tensors) -> TensorGroup:
    """The group of a gate and an up projection, of a layer or of a stack, that the model has as one parameter."""
    gate, up = sorted(stored, key=lambda key: key_map.target(key).source)
    if (shape := tuple(stored[gate].shape)) != tuple(stored[up].shape) or len(shape) not in (2, 3):
        raise CommandError(f"the base's {gate} has shape {shape}, which does not go with that of {up}")

    def to_stored(merged: Tensors) -> Tensors:
        halves = ranges.pieces(range(2 * shape[-2]), shape[-2])
        return {key: lazy.rows_of(merged[model_key], half) for key, half in zip((gate, up), halves, strict=True)}

    return TensorGroup(stored, {model_key: lazy.cat([lazy.of(stored[gate]), lazy.of(stored[up])])}, to_stored)


def _converted(key_map: KeyMap, model_key: str, stored: Tensors) -> TensorGroup:
    """The group of tensors that a transformers converter splits, joins or reorders. It needs them in full."""
    from transformers.core_model_loading import dot_natural_key, revert_weight_conversion

    def convert(tensors: _StateDict) -> _StateDict:
        converter = copy.deepcopy(key_map.target(next(iter(tensors))).converter)
        for key in sorted(tensors, key=dot_natural_key):
            converter.add_tensor(model_key, key, converter.source_patterns[key_map.target(key).source], tensors[key])
        results = converter.convert(model_key, model=key_map.model, config=key_map.model.config)
        return {key: result[0] if isinstance(result, list) else result for key, result in results.items()}

    revert = functools.partial(revert_weight_conversion, key_map.model)
    return TensorGroup(stored, _call_lazily(convert, stored), functools.partial(_call_lazily, revert))


@functools.lru_cache(maxsize=3)  # A group before and after its merge, and the one that other threads are finishing.
def _cached(compute: Callable[[], _StateDict]) -> _StateDict:
    return compute()


def _call_lazily(function: Callable[[_StateDict], _StateDict], inputs: Tensors) -> Tensors:
    """The results of `function(inputs)`, computed when one of them is first read. A meta run gives their shapes."""

    def compute() -> _StateDict:
        return function({key: lazy.materialize(tensor) for key, tensor in inputs.items()})

    def read(key: str, *block: Any) -> torch.Tensor:
        with _conversion_lock:
            result = _cached(compute)[key]
        return lazy.of(result).read(*block)

    meta = function({key: torch.empty(each.shape, dtype=each.dtype, device="meta") for key, each in inputs.items()})
    if any(each.ndim not in (2, 3) for each in meta.values()):  # Biases and kernels, which are small.
        return dict(compute())
    return {
        key: lazy.LazyTensor(tuple(each.shape), each.dtype, functools.partial(read, key)) for key, each in meta.items()
    }
