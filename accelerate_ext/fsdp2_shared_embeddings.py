"""Under FSDP2, embeddings that cannot be a unit of their own stay in the root unit.

accelerate gives them their own unit, which suits a decoder. Other models use one embedding in both the encoder and the
decoder, or nest it inside a layer.
"""

from typing import Any

import torch

from quantshard.engines.fsdp import common as fsdp, fsdp2
from quantshard.formats import has_packed
from quantshard.patching import Hook, Patch, Proceed, patcher


def _can_be_own_unit(model: torch.nn.Module, layers: list[torch.nn.Module], is_unit: Proceed) -> bool:
    """Whether the embedding `layers` lie outside every other unit, and no other module uses their parameters."""
    own, everywhere = fsdp.uses(*layers), fsdp.uses(model)
    weights = {getattr(layer, "weight", None) for layer in layers}
    is_tied_apart = len(weights) > 1 and len(own) < sum(len(fsdp.uses(layer)) for layer in layers)
    is_nested = any(
        is_unit(module) and module not in (model, *layers) and own.keys() & set(module.parameters())
        for module in model.modules()
    )
    return bool(layers) and not is_nested and not is_tied_apart and all(own[p] == everywhere[p] for p in own)


def _partial_owners(model: torch.nn.Module, layers: list[torch.nn.Module], is_unit: Proceed) -> set[torch.nn.Module]:
    """The units that would contain only some of the modules that use an embedding's weight."""
    everywhere, embeddings = fsdp.uses(model), fsdp.uses(*layers)
    return {
        module
        for module in filter(is_unit, model.modules())
        if any(count < everywhere[p] for p, count in fsdp.uses(module).items() if p in embeddings)
    }


def _prepare_model(proceed: Proceed, accelerator: Any, model: torch.nn.Module) -> object:
    from accelerate.utils import fsdp_utils

    if not has_packed(model):
        return proceed()
    plugin, layers = accelerator.state.fsdp_plugin, fsdp.embeddings(model)
    plugin.set_auto_wrap_policy(model)
    is_unit = fsdp_utils.fsdp2_prepare_auto_wrap_policy(plugin, model) or (lambda module: False)
    if _can_be_own_unit(model, layers, is_unit):
        return proceed()
    partial_owners = _partial_owners(model, layers, is_unit)

    def keeps_ties(module: torch.nn.Module) -> bool:
        return is_unit(module) and module not in partial_owners

    with (
        patcher.wrapping(fsdp_utils, "fsdp2_prepare_auto_wrap_policy", lambda *args: keeps_ties),
        patcher.wrapping_each((model, name, lambda get: None) for name in fsdp.EMBEDDING_GETTERS),
    ):
        return proceed()


PATCH = Patch(
    module=__name__,
    symptom="FSDP2 fails on the embeddings of encoders and encoder-decoders",
    optional=("bitsandbytes",),
    fixed_in="accelerate<1.14",
    uses=("accelerate.utils.fsdp_utils:fsdp2_prepare_auto_wrap_policy",),
    landed=("accelerate.utils.fsdp_utils:_plan_embedding_units",),
    hooks=(Hook(fsdp2.PREPARE_MODEL, _prepare_model),),
)
