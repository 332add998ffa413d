"""An 8-bit layer refers to its parameter, not to a second handle on the whole weight."""

from typing import Any

import torch

from quantshard.core.format import format_of
from quantshard.engines.zero3_partitions import is_partitioned
from quantshard.patch import Hook, Original, Patch


def _forward(original: Original, layer: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
    if is_partitioned(layer.weight) and (found := format_of(layer)):
        found.prepare(layer, plain_weight=False)
    return original(layer, *args, **kwargs)


PATCH = Patch(
    id="release_8bit_weights",
    library="bitsandbytes",
    symptom="Under ZeRO-3, every rank keeps each 8-bit weight whole beside its partition",
    uses=("bitsandbytes.autograd._functions:MatmulLtState.CB",),
    landed="bitsandbytes.nn.modules:_is_zero3_param",
    hooks=(Hook("bitsandbytes.nn.modules:Linear8bitLt.forward", _forward),),
)
