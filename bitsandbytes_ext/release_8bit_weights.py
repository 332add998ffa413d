"""Under ZeRO-3, an 8-bit layer keeps no second reference to its full weight beside the partitioned parameter."""

import torch

from quantshard.engines.zero3 import partitions
from quantshard.nn import prepare_layers
from quantshard.patching import Patch, before


def _drop_full_weight(self: torch.nn.Module) -> None:
    if partitions.is_partitioned(self.weight):
        prepare_layers(self)


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3, every rank keeps each 8-bit weight whole beside its partition",
    uses=("bitsandbytes.autograd._functions:MatmulLtState.CB",),
    landed=("bitsandbytes.nn.modules:Linear8bitLt._follow_partitioned_weight",),
    hooks=(before("bitsandbytes.nn.modules:Linear8bitLt.forward", _drop_full_weight),),
)
