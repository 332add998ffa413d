"""The packing of each stack of experts that a `LayerFormat` has, or makes while loading."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from quantshard import core
from quantshard.core import stack_packing
from quantshard.loading import expert_keys
from quantshard.loading.expert_keys import Fused, PerExpert, StackKeys
from quantshard.loading.model_keys import ModelKeys


class FoundStack(NamedTuple):
    keys: StackKeys
    packing: core.Packing[Any]
    stored: core.Stored


def packed(
    names: ModelKeys, weights: core.LayerFormat, settings: core.Settings, tensors: Mapping[str, Any]
) -> Iterator[FoundStack]:
    """The checkpoint decides which stacks are quantized. Each is described while the one before is read."""
    done = set()
    for stack in expert_keys.per_expert(names, tensors):
        if any(weights.is_quantized(each) for experts in stack.projections.values() for each in experts.values()):
            done.update(stack.keys)
            yield _of_experts(names, weights, settings, stack)
    for whole in expert_keys.fused(names, {key: each for key, each in tensors.items() if key not in done}):
        keys = keys_by_suffix(weights, whole)
        if weights.is_quantized(stored := {suffix: whole.tensors[key] for suffix, key in keys.items()}):
            yield FoundStack(whole, _of_fused(weights, settings, whole, stored, keys), whole.tensors)


def to_pack(
    names: ModelKeys, weights: core.LayerFormat, settings: core.Settings, tensors: Mapping[str, Any]
) -> Iterator[FoundStack]:
    """The stacks of a 16-bit checkpoint that the format quantizes."""
    stacks: list[PerExpert | Fused] = [*expert_keys.per_expert(names, tensors), *expert_keys.fused(names, tensors)]
    for stack in stacks:
        site = core.Site((stack.key,), *stack.outputs_and_inputs, settings, stack.shape[0])
        if not weights.packs_stack(names.model, site):
            continue
        if isinstance(stack, PerExpert):
            stack.require_all()
            source = stack.fused()
        else:
            source = stack.tensors.get(stack.name)
            if source is not None and stack.is_flipped != core.has_inputs_first(stack.module):
                source = source.transposed() if isinstance(source, core.StoredTensor) else source.mT
        stored = {} if source is None else {"weight": source}
        core.Parts(stack.key, stored, site.experts).take("weight", core.FLOATS, (site.outputs, site.inputs))
        packing = weights.packing(site, None)
        keys = {part.suffix: stack.name + part.suffix.removeprefix("weight") for part in packing.parts}
        layout = stack.shape, core.has_inputs_first(stack.module)
        yield FoundStack(stack, stack_packing.of_fused(packing, keys, *layout), stored)


def _of_experts(names: ModelKeys, weights: core.LayerFormat, settings: core.Settings, stack: PerExpert) -> FoundStack:
    stack.require_all()
    (outputs, inputs), stored, known = stack.outputs_and_inputs, dict[str, Any](), dict[object, Any]()
    experts = [dict[str, Any]() for _ in range(stack.shape[0])]
    for projection, by_index in stack.projections.items():
        own_name = names.renamed(f"{stack.stem}.0.{projection}.weight").split(".")[-2]
        for index, tensors in by_index.items():
            paths = dict.fromkeys([f"{stack.stem}.{index}.{projection}", f"{stack.path}.{index}.{own_name}"])
            site = core.Site(tuple(paths), outputs // stack.count, inputs, settings)
            kind = weights.scheme_name(site), *((suffix, each.dtype, each.shape) for suffix, each in tensors.items())
            packing, values = known.get(kind, (None, None))
            if packing is None or _values(packing, tensors) != values:  # Describing each matrix would take seconds.
                packing = _of_matrix(weights, site, tensors)
                known[kind] = packing, _values(packing, tensors)
            experts[index][own_name] = packing
            stored |= {f"{index}.{own_name}.{suffix}": tensor for suffix, tensor in tensors.items()}
    packing = stack_packing.of_experts(experts, stack.shape, core.has_inputs_first(stack.module))
    return FoundStack(stack, packing, stored)


def _values(packing: core.Packing[Any], tensors: core.Stored) -> list[bytearray]:
    return [core.bytes_of(tensors[suffix]) for suffix in packing.follows]


def _of_matrix(weights: core.LayerFormat, site: core.Site, tensors: core.Stored) -> core.Packing[core.Decode]:
    if weights.is_quantized(tensors):
        return weights.packing(site, tensors)
    return stack_packing.unquantized(weights.name, site.names[0], tensors, (site.outputs, site.inputs))


def keys_by_suffix(weights: core.LayerFormat, stack: Fused) -> dict[str, str]:
    return {_suffix(weights, key.removeprefix(stack.name)): key for key in stack.tensors}


def _suffix(weights: core.LayerFormat, rest: str) -> str:
    """What a linear layer would call the tensor whose key has `rest` after the stack's name."""
    is_of_weight = not rest or f"weight{rest}" in weights.marks
    return f"weight{rest}" if is_of_weight and rest[1:] not in weights.marks else rest[1:]


def fused_site(weights: core.LayerFormat, settings: core.Settings, stack: Fused) -> tuple[core.Site, bool]:
    """With whether its matrices are the transposes of the model's.

    Codes that keep the stack's own name also keep its order of inputs and outputs. Others are a linear layer's.
    """
    keeps_order = stack.name in stack.tensors and not weights.packs_while_loading
    is_flipped = stack.is_flipped if keeps_order else core.has_inputs_first(stack.module)
    shape = (stack.shape[2], stack.shape[1]) if is_flipped else (stack.shape[1], stack.shape[2])
    return core.Site(core.stack_names(stack.path, stack.name), *shape, settings, stack.shape[0]), is_flipped


def _of_fused(
    weights: core.LayerFormat, settings: core.Settings, stack: Fused, stored: core.Stored, keys: Mapping[str, str]
) -> core.Packing[Any]:
    site, is_flipped = fused_site(weights, settings, stack)
    return stack_packing.of_fused(weights.packing(site, stored), keys, stack.shape, is_flipped)
