"""All that a patch needs to put in for a load in shares."""

import functools
from typing import Any

from quantshard.core.engine import Engine
from quantshard.core.format import format_for, known_formats
from quantshard.ledger import is_applied
from quantshard.loading import from_pretrained, raw_memory, v4, v5
from quantshard.loading.load import current_load
from quantshard.log import warn_once
from quantshard.patch import Hook, Original


def load_for(engine: Engine, scales_patch: str) -> tuple[Hook, ...]:
    """`scales_patch` is the id of the patch with which `engine` can take scales as shares too."""
    offer = Hook(from_pretrained.PREPROCESS, functools.partial(_offer_load, engine, scales_patch))
    return (*from_pretrained.HOOKS, *v4.HOOKS, *v5.HOOKS, *raw_memory.HOOKS, offer)


def _offer_load(
    engine: Engine, scales_patch: str, original: Original, quantizer: Any, *args: object, **kwargs: object
) -> object:
    load = current_load.get()
    if load and load.together and engine.is_configured():
        if (weights := format_for(vars(quantizer.quantization_config))) is None:
            method = quantizer.quantization_config.quant_method
            warn_once(
                f"{getattr(method, 'value', method)} weights are not sharded while loading, so every rank holds the "
                f"whole model. Only {' and '.join(each.name for each in known_formats)} weights are."
            )
        elif engine.accepts(weights, kwargs.get("device_map")):
            load.engine, load.cuts_scales = engine, is_applied(scales_patch)
    return original(quantizer, *args, **kwargs)
