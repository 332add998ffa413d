"""The rules by which ZeRO-3 gathers a quantized model, as pure functions.

The engine (`unit_hooks`, `prefetch`) and `quantshard plan` both call them. A unit is a module whose parameters are
all-gathered and released together. Sizes are in elements, as in DeepSpeed's config, and `numel` gives a parameter's
unsharded size.
"""

from collections.abc import Callable, Iterable, Sequence

from torch import nn

from quantshard.engines import units
from quantshard.nn import quantized_weights


def choose_units(
    model: nn.Module,
    max_live: int,
    numel: Callable[..., int],
    is_excluded: Callable[[nn.Module], bool] = lambda module: False,
) -> list[nn.Module]:
    """Each layer, or its largest parts if it is excluded or has more than `max_live` elements (0 is no limit)."""

    def can_be_unit(module: nn.Module) -> bool:
        # A stack of experts is not counted: it cannot be split, and alone it would be gathered again to recompute.
        stacks = sum(numel(weight.tensor) for weight in quantized_weights(module) if weight.is_stack)
        fits = not max_live or sum(map(numel, module.parameters())) - stacks <= max_live
        # A list of experts is never split, because ranks that gather different experts would hang.
        return not is_excluded(module) and (fits or any(map(units.is_expert_list, module.children())))

    return [part for layer in units.layers(model) for part in units.split(layer, can_be_unit)]


def prefetch_size(bucket_size: int, module_count: int, unit_numel: int) -> int:
    """How far to prefetch when a unit is fetched: a bucket for each of its modules, and at least two such units.

    That reaches the limit of live parameters as gathering by module does. A `bucket_size` of 0 turns prefetching off.
    """
    return bucket_size and max(bucket_size * module_count, 2 * unit_numel)


def all_gathers(by_module: list[set[nn.Parameter]]) -> list[set[nn.Parameter]]:
    """Group a prefetch's parameters, given as one set for each module, into one set for each all-gather.

    A long prefetch goes module by module: the first is needed soon, and what is gathered briefly exists twice. Two
    modules go together, because at the limit of live parameters each prefetch ends one module and starts the next.
    """
    return [by_module[0] | by_module[1]] if len(by_module) == 2 else by_module


def kept_until_next_use(
    parameters: Sequence[nn.Parameter],
    room: int,
    upcoming: Iterable[nn.Parameter],
    numel: Callable[..., int],
    is_missing: Callable[..., bool],
) -> Sequence[nn.Parameter]:
    """The last of a unit's `parameters`, as many as can stay gathered until the unit is used again, as in backward.

    Args:
        room: How far the gathered parameters, these included, are below the limit of live parameters.
        upcoming: The parameters that the rest of the step uses, in order. Those before the unit's next use come first.
        is_missing: Whether a parameter has yet to be gathered, and so will need room.
    """
    sizes, counted = {id(each): numel(each) for each in parameters}, set()
    room += sum(sizes.values())
    for parameter in upcoming:
        key = id(parameter)
        if room <= 0 or key in sizes:
            break
        if key not in counted and is_missing(parameter):
            counted.add(key)
            room -= numel(parameter)
    else:
        return []
    first = len(parameters)
    while first and room > 0:
        first -= 1
        room -= sizes[id(parameters[first])]
    return parameters[first:]
