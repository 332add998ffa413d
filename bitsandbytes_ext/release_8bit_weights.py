"""An 8-bit layer refers to its parameter, not to a second handle on the whole weight."""

from typing import Any

import torch

from quantshard.patch import Hook, Original, Patch
from quantshard.sharding.access import is_partitioned
from quantshard.sharding.packed import follow_weight


def _forward(original: Original, layer: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    if is_partitioned(layer.weight):
        follow_weight(layer)
    return original(layer, *args, **kwargs)


PATCH = Patch(
    id="release_8bit_weights",
    library="bitsandbytes",
    symptom="Under ZeRO-3, every rank keeps each 8-bit weight whole beside its partition",
    uses=("bitsandbytes.autograd._functions:MatmulLtState.CB",),
    landed="bitsandbytes.nn.modules:_is_zero3_param",
    hooks=(Hook("bitsandbytes.nn.modules:Linear8bitLt.forward", _forward),),
)
