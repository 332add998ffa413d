"""An 8-bit layer refers to its parameter, not to a second handle on the whole weight."""

from typing import Any

import torch

from quantshard.patch import Hook, Original, Patch
from quantshard.sharding.access import is_partitioned
from quantshard.sharding.packed import is_8bit


def _forward(original: Original, layer: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    weight = layer.weight
    if is_partitioned(weight) and is_8bit(weight):
        if weight.CB is not None:
            layer.init_8bit_state()
        layer.state.CB = weight  # ZeRO-3 swaps the parameter's data on every gather and release.
    return original(layer, *args, **kwargs)


PATCH = Patch(
    id="release_8bit_weights",
    library="bitsandbytes",
    symptom="Under ZeRO-3, every rank keeps each 8-bit weight whole beside its partition",
    uses=("bitsandbytes.nn.modules:Linear8bitLt.init_8bit_state",),
    hooks=(Hook("bitsandbytes.nn.modules:Linear8bitLt.forward", _forward),),
)
