"""Gives each `from_pretrained` call its `Load`, and turns one rank's failure into every rank's."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch.nn import Module

from quantshard.core.format import format_for
from quantshard.core.rendezvous import current_agreement
from quantshard.engines.access import ENGINES
from quantshard.loading.load import Load, current_load
from quantshard.log import warn_once
from quantshard.patch import Hook, Original
from quantshard.scope import is_disabled, setting

FROM_PRETRAINED = "transformers.modeling_utils:PreTrainedModel.from_pretrained"
PREPROCESS = "transformers.quantizers.base:HfQuantizer.preprocess_model"
POSTPROCESS = "transformers.quantizers.base:HfQuantizer.postprocess_model"

_taking_turns = ContextVar("quantshard_taking_turns", default=False)


def _new_load(kwargs: dict[str, object]) -> Load:
    self_distributed = any(kwargs.get(key) is not None for key in ("distributed_config", "tp_plan", "device_mesh"))
    configured = any(engine.is_configured() for engine in ENGINES) and not self_distributed
    return Load(configured and not _taking_turns.get(), bool(kwargs.get("ignore_mismatched_sizes")))


@contextmanager
def _sharing_failures(load: Load, kwargs: dict[str, object]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not load.together or load.finished or hasattr(error, "_ranks_were_told"):
            raise
        quantized = load.agreement.started or kwargs.get("quantization_config") is not None
        reported = load.agreement.fail(error, peers_expected=quantized)
        vars(reported)["_ranks_were_told"] = True
        if reported is error:
            raise
        raise reported from error


def _from_pretrained(original: Original, *args: object, **kwargs: object) -> object:
    load = None if is_disabled() else _new_load(kwargs)
    with setting(current_load, load):
        if load is None:
            return original(*args, **kwargs)
        with setting(current_agreement, load.agreement), _sharing_failures(load, kwargs), load.cleanup:
            if load.together:
                _postpone_full_collections(load)
            return original(*args, **kwargs)


def _postpone_full_collections(load: Load) -> None:
    """One walks every object of every imported library, and stalls the readers for about as long as they read."""
    thresholds = gc.get_threshold()
    load.cleanup.callback(gc.set_threshold, *thresholds)
    gc.set_threshold(*thresholds[:2], 2**30)


def _auto_from_pretrained(original: Original, *args: object, **kwargs: object) -> object:
    """The Auto classes read the config first, and that can fail on one rank too."""
    if is_disabled():
        return original(*args, **kwargs)
    with _sharing_failures(_new_load(kwargs), kwargs):
        return original(*args, **kwargs)


def _preprocess_model(original: Original, quantizer: Any, *args: object, **kwargs: Any) -> object:
    result = original(quantizer, *args, **kwargs)
    if (load := current_load.get()) and (weights := format_for(vars(quantizer.quantization_config))):
        if _taking_turns.get() and any(engine.is_configured() for engine in ENGINES):
            warn_once("a load inside main_process_first() is not sharded, as that takes all ranks. Move it out.")
        load.weights, load.quantizer = weights, quantizer
        load.files = [str(path) for path in kwargs.get("checkpoint_files") or ()]
        load.begin(quantizer.quantization_config.to_dict())
    return result


def _postprocess_model(
    original: Original, quantizer: object, model: Module, *args: object, **kwargs: object
) -> object:
    result = original(quantizer, model, *args, **kwargs)
    if load := current_load.get():
        load.finish(model)
    return result


def _goes_first(original: Original, *args: object, **kwargs: object) -> Iterator[None]:
    with setting(_taking_turns, True):
        yield from original(*args, **kwargs)


@contextmanager
def _main_process_first(original: Original, *args: object, **kwargs: object) -> Iterator[None]:
    with setting(_taking_turns, True), original(*args, **kwargs):
        yield


HOOKS = (
    Hook(FROM_PRETRAINED, _from_pretrained),
    Hook("transformers.models.auto.modeling_auto:AutoModel*.from_pretrained", _auto_from_pretrained),
    Hook(PREPROCESS, _preprocess_model, ("model",)),
    Hook(POSTPROCESS, _postprocess_model, ("model",)),
    Hook("accelerate.state:PartialState._goes_first", _goes_first, when="accelerate"),
    Hook("transformers.training_args:TrainingArguments.main_process_first", _main_process_first),
)
