"""A weight's scales as a ZeRO-3 parameter that belongs to no module, and is gathered and released with the weight."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from quantshard.distributed import reinterpret_as
from quantshard.engines.zero3 import partitions
from quantshard.formats import Scales, is_packed
from quantshard.patching.patch import Proceed


def attach(weight: nn.Parameter, scales: Scales, words: Tensor) -> nn.Parameter:
    module = scales.move_to(words)
    module.store = lambda words, values: partitions.store(words, reinterpret_as(values, words.dtype, words.ds_numel))
    weight._scale_words = module.words
    return module.words


def carry_along(init: Any, parameter: nn.Parameter) -> None:
    """On the instances, so that a model keeps working after `remove_patches()`. Any parameter may lead a gather."""
    if getattr(parameter.all_gather_coalesced, "func", None) is not _fetch:
        parameter.all_gather_coalesced = functools.partial(_fetch, parameter.all_gather_coalesced)
    if "_all_gather" not in vars(init):
        init._all_gather = functools.partial(_gather, init._all_gather)
        init._partition = functools.partial(_partition, init._partition)


def _words_of(parameters: Iterable[nn.Parameter], status: str) -> list[nn.Parameter]:
    attached = (vars(parameter).get("_scale_words") for parameter in parameters)
    return [words for words in attached if words is not None and words.ds_status.name == status]


def released(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """The scales that must be gathered with these."""
    return _words_of(parameters, "NOT_AVAILABLE")


def _fetch(gather: Proceed, params: Iterable[nn.Parameter], *args: object, **kwargs: object) -> object:
    params = list(params)
    return gather(params + released(params), *args, **kwargs)


def _gather(gather: Proceed, params: list[nn.Parameter], async_op: bool = False, **options: object) -> object:
    """Given several tensors, older DeepSpeed takes the first one's dtype for all.

    It also waits only for the last, and gloo may finish that one first.
    """
    for words in released(params):
        gather([words])
    if async_op or not any(map(is_packed, params)):
        return gather(params, async_op=async_op, **options)
    for dtype in dict.fromkeys(each.ds_tensor.dtype for each in params):
        gather([each for each in params if each.ds_tensor.dtype == dtype], **options)
    return None


def _partition(partition: Proceed, params: list[nn.Parameter], *args: object, **kwargs: object) -> None:
    partition(params, *args, **kwargs)
    # They change only by assignment, which stores them itself.
    if words := _words_of(filter(partitions.is_released, params), "AVAILABLE"):
        partition(words)
