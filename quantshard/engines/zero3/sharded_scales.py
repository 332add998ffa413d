"""Makes a weight's scales a ZeRO-3 parameter that has no module, and is gathered and released with the weight."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from quantshard.distributed import reinterpret_as
from quantshard.engines.zero3 import partitions
from quantshard.formats import Scales, is_packed
from quantshard.patching import Proceed


def attach(weight: nn.Parameter, scales: Scales, words: Tensor) -> nn.Parameter:
    """Move a weight's scales into a new parameter, and return it. `words` is their bytes in the weight's dtype."""
    module = scales.move_to(words)
    module.store = lambda words, values: partitions.store(words, reinterpret_as(values, words.dtype, words.ds_numel))
    weight._scale_words = module.words
    return module.words


def carry_along(init: Any, parameter: nn.Parameter) -> None:
    """Wrap DeepSpeed's gathers and releases so that they include the scales.

    The wrappers are set on the instances, so that a model keeps working after `remove_patches()`. Every parameter
    needs them, since DeepSpeed calls the method of whichever is first in a list.
    """
    if getattr(parameter.all_gather_coalesced, "func", None) is not _fetch:
        parameter.all_gather_coalesced = functools.partial(_fetch, parameter.all_gather_coalesced)
    if "_all_gather" not in vars(init):
        init._all_gather = functools.partial(_gather, init._all_gather)
        init._partition = functools.partial(_partition, init._partition)


def _scales_with_status(parameters: Iterable[nn.Parameter], status: str) -> list[nn.Parameter]:
    """These parameters' scales, where they have that `ZeroParamStatus`."""
    attached = (vars(parameter).get("_scale_words") for parameter in parameters)
    return [words for words in attached if words is not None and words.ds_status.name == status]


def released(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """These parameters' scales that are not gathered."""
    return _scales_with_status(parameters, "NOT_AVAILABLE")


def _fetch(gather: Proceed, params: Iterable[nn.Parameter], *args: object, **kwargs: object) -> object:
    params = list(params)
    return gather(params + released(params), *args, **kwargs)


def _gather(gather: Proceed, params: list[nn.Parameter], async_op: bool = False, **options: object) -> object:
    """Wraps `Init._all_gather`: gathers the scales, and then the parameters of one dtype at a time.

    Given several tensors, older DeepSpeed takes the first one's dtype for all. It also waits only for the last, and
    gloo may finish that one first.
    """
    for words in released(params):
        gather([words])
    if async_op or not any(map(is_packed, params)):
        return gather(params, async_op=async_op, **options)
    for dtype in dict.fromkeys(each.ds_tensor.dtype for each in params):
        gather([each for each in params if each.ds_tensor.dtype == dtype], **options)
    return None


def _partition(partition: Proceed, params: list[nn.Parameter], *args: object, **kwargs: object) -> None:
    """Wraps `Init._partition`: releases the scales of the weights that it has released."""
    partition(params, *args, **kwargs)
    # Scales change only by assignment, which stores them, so they are never passed as updated.
    if words := _scales_with_status(filter(partitions.is_not_gathered, params), "AVAILABLE"):
        partition(words)
