"""Gives each `from_pretrained` call its `Load`, and makes a failure on one rank an error on every rank."""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from torch import nn

from quantshard import errors
from quantshard.distributed import Rendezvous, current_rendezvous
from quantshard.engines import access
from quantshard.engines.base import Engine
from quantshard.engines.fsdp import common as fsdp
from quantshard.formats import NotCoveredError, format_for
from quantshard.loading import parameter_hooks, v4, v5
from quantshard.loading.load import Load, current_load, format_loaded_by
from quantshard.patching import Hook, Proceed, after, before, fallback, patcher, scope

FROM_PRETRAINED = "transformers.modeling_utils:PreTrainedModel.from_pretrained"
PREPROCESS = "transformers.quantizers.base:HfQuantizer.preprocess_model"
POSTPROCESS = "transformers.quantizers.base:HfQuantizer.postprocess_model"

_DISTRIBUTING = ("distributed_config", "tp_plan", "tp_size", "device_mesh")
_LOCATING = (
    "pretrained_model_name_or_path",
    "revision",
    "subfolder",
    "cache_dir",
    "token",
    "proxies",
    "local_files_only",
)

_taking_turns = ContextVar("quantshard_taking_turns", default=False)
"""Set inside `main_process_first`, where the ranks load one after another."""


def _asks_for_tensor_parallelism(settings: Any) -> bool:
    fields = settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})
    return bool(fields.get("tp_plan") or (fields.get("tp_size") or 1) > 1) and fallback.has_peers()


def _new_load(kwargs: dict[str, object]) -> Load:
    self_distributed = any(kwargs.get(key) is not None for key in _DISTRIBUTING)
    configured = access.is_any_configured() and not self_distributed
    chosen = fsdp.chosen_group.get()
    load = Load(configured and not _taking_turns.get(), bool(kwargs.get("ignore_mismatched_sizes")))
    load.source = {key: kwargs[key] for key in _LOCATING if kwargs.get(key) is not None}
    load.rendezvous, load.self_distributed = Rendezvous(load_group=chosen and chosen.load_group), self_distributed
    load.is_tensor_parallel = any(map(_asks_for_tensor_parallelism, (kwargs, kwargs.get("distributed_config"))))
    if _taking_turns.get():
        load.unsupported_reason = (
            "a load inside main_process_first() is not sharded, as that takes all ranks. Move it out."
        )
    return load


@contextmanager
def _reporting_failures(load: Load, kwargs: dict[str, object]) -> Iterator[None]:
    """Tell the other ranks of an exception in the block, once, so that they do not wait for this one."""
    try:
        yield
    except Exception as error:
        is_known_to_all = isinstance(error, NotCoveredError) or hasattr(error, "_ranks_were_told")
        if not load.together or load.finished or is_known_to_all:
            raise
        quantized = bool(load.is_quantized or load.rendezvous.token) or kwargs.get("quantization_config") is not None
        reported = load.rendezvous.fail(error, peers_expected=quantized)
        vars(reported)["_ranks_were_told"] = True
        if reported is error:
            raise
        raise reported from error


def _from_pretrained(proceed: Proceed, **options: object) -> object:
    """Load in shards. If the checkpoint's headers then show a variant that is not covered, start again without."""
    if scope.is_disabled():
        with scope.setting(current_load, None):
            return proceed()
    try:
        return _attempt(proceed, _new_load(options), options)
    except NotCoveredError as cause:  # Some variants show only in the checkpoint, which the ranks agree on.
        (load := _new_load(options)).not_covered = NotCoveredError(*cause.args)
    return _attempt(proceed, load, options)


def _attempt(proceed: Proceed, load: Load, options: dict[str, object]) -> object:
    with (
        scope.setting(current_load, load),
        scope.setting(current_rendezvous, load.rendezvous),
        _reporting_failures(load, options),
        load.cleanup,
    ):
        if load.together:
            # A full collection walks every imported library, and stalls the readers for as long as they read.
            load.cleanup.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(*gc.get_threshold()[:2], 2**30)
        return proceed()


def _auto_from_pretrained(proceed: Proceed, **options: object) -> object:
    """The Auto classes read the config first, and that can fail on one rank too."""
    with nullcontext() if scope.is_disabled() else _reporting_failures(_new_load(options), options):
        return proceed()


def _offer_load(engine: Engine, scales: str, self: Any, device_map: object = None) -> None:
    """Give the load to `engine` if that is configured and can take it. With the patch `scales`, it shards those."""
    load, quant_format = current_load.get(), format_for(vars(self.quantization_config))
    if load and quant_format and load.together and engine.is_configured():
        load.unsupported_reason = load.unsupported_reason or engine.unsupported_reason(quant_format, device_map)
        if not load.unsupported_reason and format_loaded_by(self):
            load.engine, load.shards_scales = engine, patcher.is_applied(scales)


def _preprocess_model(proceed: Proceed, self: Any, checkpoint_files: list[str] | None = None) -> object:
    """Once the quantizer is known, and before any weight is read, have the ranks compare their settings."""
    if load := current_load.get():
        load.files = list(map(str, checkpoint_files or ()))
    result = proceed()
    if load and format_for(vars(self.quantization_config)):
        load.quant_format, load.quantizer = format_loaded_by(self), self
        if load.is_tensor_parallel and load.quant_format:
            raise errors.UnsupportedSetupError(
                f"Tensor parallelism cannot split {load.quant_format.name} weights. Leave tp_size, tp_plan and "
                "distributed_config out, and shard the model with FSDP or ZeRO-3."
            )
        load.begin(self.quantization_config.to_dict() if load.quant_format else {})
    return result


def _finish_load(model: nn.Module) -> None:
    if load := current_load.get():
        load.finish(model)


@contextmanager
def _main_process_first(proceed: Proceed) -> Iterator[None]:
    with scope.setting(_taking_turns, True), proceed():
        yield


RENDEZVOUS_HOOKS = (
    Hook(FROM_PRETRAINED, _from_pretrained),
    Hook("transformers.models.auto.modeling_auto:AutoModel*.from_pretrained", _auto_from_pretrained),
    Hook(PREPROCESS, _preprocess_model),
    after(POSTPROCESS, _finish_load),
    Hook("accelerate.state:PartialState.main_process_first", _main_process_first, "accelerate"),
    Hook("accelerate.state:PartialState.local_main_process_first", _main_process_first, "accelerate"),
    Hook("transformers.training_args:TrainingArguments.main_process_first", _main_process_first),
)
"""These are installed with any selection of patches, so that ranks with different selections notice."""


def load_for(engine: Engine, scales_patch: str) -> tuple[Hook, ...]:
    """The hooks that shard a load for `engine`. With the patch `scales_patch`, the scales stay sharded too."""
    offer = before(PREPROCESS, functools.partial(_offer_load, engine, scales_patch))
    return (*RENDEZVOUS_HOOKS, *v4.HOOKS, *v5.HOOKS, *parameter_hooks.HOOKS, offer)
