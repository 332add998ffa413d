"""An 8-bit layer refers to its parameter, not to a second handle on the whole weight."""

import torch

from quantshard.engines.zero3 import partitions
from quantshard.nn import prepare_layers
from quantshard.patching.patch import Hook, Patch, Proceed


def _forward(proceed: Proceed, self: torch.nn.Module) -> torch.Tensor:
    if partitions.is_partitioned(self.weight):
        prepare_layers(self)
    return proceed()


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3, every rank keeps each 8-bit weight whole beside its partition",
    uses=("bitsandbytes.autograd._functions:MatmulLtState.CB",),
    landed=("bitsandbytes.nn.modules:Linear8bitLt._follow_partitioned_weight",),
    hooks=(Hook("bitsandbytes.nn.modules:Linear8bitLt.forward", _forward),),
)
