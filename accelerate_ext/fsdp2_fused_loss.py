"""Under FSDP2, a head stays in the root unit if the model's loss reads its weight without calling it, as Liger's does.

accelerate makes a unit of the final norm and the head, so that the norm gathers both. In a peft model it does not find
the norm, and nothing gathers the head.
"""

import inspect
from typing import Any

from torch import nn

from quantshard.engines.fsdp import common as fsdp, fsdp2
from quantshard.formats import has_packed
from quantshard.patching import Hook, Patch, Proceed, patcher


def _has_fused_loss(model: nn.Module) -> bool:
    """Whether a model in here has Liger's forward pass, which is recognized by its `skip_logits` argument."""
    models = (each for each in model.modules() if hasattr(type(each), "get_output_embeddings"))
    return any("skip_logits" in inspect.signature(each.forward).parameters for each in models)


def _prepare_model(proceed: Proceed, model: Any) -> object:
    if not (has_packed(model) and _has_fused_loss(model)):
        return proceed()
    layers = fsdp.embeddings(model)
    # A tied head is in the embedding's unit, and so is gathered.
    if len(layers) < 2 or not {*layers[0].parameters()}.isdisjoint(layers[1].parameters()):
        return proceed()
    with patcher.wrapping(model, "get_output_embeddings", lambda get: None):
        return proceed()


PATCH = Patch(
    module=__name__,
    symptom='Under FSDP2, a peft model fails with Liger\'s loss on "mixed torch.Tensor and DTensor"',
    optional=("bitsandbytes",),
    fixed_in="accelerate<1.14",
    landed=("accelerate.utils.fsdp_utils:_has_fused_loss",),
    hooks=(Hook(fsdp2.PREPARE_MODEL, _prepare_model),),
)
