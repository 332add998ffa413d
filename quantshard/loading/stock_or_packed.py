"""Decides whether a checkpoint in AWQ, GPTQ, FP8 and so on gets packed layers, or the stock load and a warning."""

import json
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import nn

from quantshard import errors
from quantshard.engines import access
from quantshard.formats import MODELOPT_FILE, Format, NotCoveredError, Settings, completed, format_for
from quantshard.loading.from_pretrained import PREPROCESS
from quantshard.loading.load import Load, current_load
from quantshard.loading.whole_loads import first_to_load
from quantshard.mapping.completeness import required_among
from quantshard.mapping.head_blocks import regrouped_scales
from quantshard.mapping.key_map import key_map_for
from quantshard.mapping.packings import refuse_dequantizing
from quantshard.mapping.undecoded import NOT_FOR_DECODING
from quantshard.patching import Hook, Proceed, after, fallback, patcher, scope

_LOOKUP_ERRORS = ("gated_repo", "missing_entries", "connection_errors")

prefers_packed = ContextVar("quantshard_prefers_packed", default=False)
"""Set while a trainer adds `dequantize=True` of its own accord. That then counts only if the stock load is taken."""


def _format_of(config: Any) -> Format | None:
    """The format of a quantization config, if its layers would be `PackedLinear`s."""
    quant_format = config and format_for(completed(config, {}) if isinstance(config, dict) else vars(config))
    return quant_format if quant_format and not quant_format.has_own_layers else None


def _as_settings(config: Any) -> dict[str, Any]:
    """The fields of a quantization config, which may be an object, a dict or None."""
    fields = config if isinstance(config, dict) else {**vars(config), **config.to_dict()} if config else {}
    if not isinstance(config, dict):
        fields.pop("quantization_config", None)  # compressed-tensors' own object, which `to_dict` has spelled out.
    return {key: getattr(value, "value", value) for key, value in fields.items()}


def would_be_sharded(config: Any) -> bool:
    """Whether the checkpoint with this model config is quantized in a covered format, and an engine would take it."""
    stored = _as_settings(getattr(config, "quantization_config", None))
    settings = completed(stored, {**vars(config), "model_type": config.model_type})
    if scope.is_disabled() or not access.is_any_configured() or not (quant_format := format_for(settings)):
        return False
    return quant_format.has_own_layers or _cause_for_stock(quant_format, settings, {}) is None


def _get_quantizer(proceed: Proceed, config: Any, quantization_config: Any, device_map: object) -> object:
    """Give transformers our quantizer in the place of its own, if the format covers these settings."""
    if not ((load := current_load.get()) and load.together):
        return proceed()
    holders = config, config.get_text_config(decoder=True)
    own = next(filter(None, (getattr(each, "quantization_config", None) for each in holders)), None)
    stored, asked = _as_settings(own), _as_settings(quantization_config)
    if prefers_packed.get() and asked.get("dequantize"):
        asked = {}
    modelopt_file = getattr(own, "modelopt_file", None) or _read_modelopt_file(load, stored, asked)
    if modelopt_file and not stored:
        stored, load.is_in_modelopt_file = _parsed(modelopt_file), True
    settings = completed(stored or asked, {**vars(config), "model_type": config.model_type})
    quant_format, asked_format = _format_of(settings), _format_of(asked or settings)
    # transformers itself refuses two different formats. It has one config class for FP8 and its subclasses.
    if quant_format is None or not isinstance(quant_format, type(asked_format)):
        return proceed()
    load.is_quantized = True
    if cause := load.not_covered or _cause_for_stock(quant_format, stored and settings, asked):
        if cause.args and not load.is_in_modelopt_file:  # transformers ignores that file, and any codes are refused.
            load.unsupported_reason = f"{cause.args[0]} is not covered, so transformers loads it."
            # Reported now, as the stock load may fail for want of a package.
            fallback.report(load.unsupported_reason, first_to_load())
        load.not_covered = cause
        return proceed()

    from quantshard.loading.quantizer import PackingQuantizer, StoredConfig

    config.quantization_config = StoredConfig(stored or asked, settings, modelopt_file)
    quantizer = PackingQuantizer(config.quantization_config, pre_quantized=bool(stored))
    return quantizer, config, quantizer.update_device_map(device_map)


def _read_modelopt_file(load: Load, stored: Settings, asked: Settings) -> bytes | None:
    """The content of the checkpoint's hf_quant_config.json, if it has one and ModelOpt may have quantized it."""
    from transformers.utils import cached_file

    options = dict(load.source)
    name = options.pop("pretrained_model_name_or_path", None)
    if name is None or not ({"quant_algo", "quantization"} & stored.keys() if stored else not asked):
        return None
    quiet = dict.fromkeys((f"_raise_exceptions_for_{each}" for each in _LOOKUP_ERRORS), False)
    path = None if Path(name).is_file() else cached_file(name, MODELOPT_FILE, **options, **quiet)
    return Path(path).read_bytes() if path else None


def _parsed(modelopt_file: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(modelopt_file))
    except (ValueError, TypeError) as error:
        raise OSError(f"The checkpoint's {MODELOPT_FILE} is not a JSON object: {error}") from error


def _follow_adapter(proceed: Proceed) -> object:
    """Given an adapter's folder, transformers loads the base that it names."""
    result = proceed()
    if (load := current_load.get()) and result[0] is not None:
        load.source = {**load.source, "pretrained_model_name_or_path": result[1]}
    return result


def _cause_for_stock(quant_format: Format, stored: Settings, asked: Settings) -> NotCoveredError | None:
    """Why transformers must load it, going by the `stored` settings and those that the script `asked` for."""
    try:
        for settings in (stored, asked):
            refuse_dequantizing(quant_format, settings)
        if not (stored or quant_format.quantizes_on_load):
            raise NotCoveredError(f"quantizing to {quant_format.name} while loading")
        quant_format.check(stored or asked)
    except NotCoveredError as cause:
        return cause.with_traceback(None)
    return None


def _keep_stored_config(proceed: Proceed, config_dict: dict[str, Any], **options: object) -> object:
    """Ignore `quantization_config=None`. The Auto classes would erase the checkpoint's, leaving layers random."""
    is_erased = options.get("quantization_config", ()) is None and options.get("return_unused_kwargs")
    if not is_erased or scope.is_disabled() or not access.is_any_configured():
        return proceed()
    is_ours = _format_of(config_dict.get("quantization_config"))
    return proceed(quantization_config=patcher.OMITTED) if is_ours else proceed()


def _preprocess_model(proceed: Proceed, self: Any, model: nn.Module) -> object:
    if not ((load := current_load.get()) and (quant_format := _format_of(self.quantization_config))):
        return proceed()
    with quant_format.around_stock():
        result = proceed()
    if self.pre_quantized and not hasattr(self, "packs_layers"):
        _refuse_blocks_by_head(model, load, vars(self.quantization_config))
    return result


def _refuse_blocks_by_head(model: nn.Module, load: Load, settings: Settings) -> None:
    """transformers would spread such scales evenly over the rows, and so give wrong weights."""
    for path, _ in regrouped_scales(key_map_for(model, ()), load.stored, settings):
        raise errors.UnsupportedSetupError(
            f"The FP8 scales of {path} go by attention head, which transformers cannot decode. Load this model under "
            "ZeRO-3 or FSDP, without dequantize=True."
        )


def _refuse_random_weights(model: nn.Module, loading_info: Any) -> None:
    """Refuse a load with missing weights, other than those of a new head."""
    load, missing = current_load.get(), loading_info.missing_keys
    if not (load and not load.finished and load.quantizer and _format_of(load.quantizer.quantization_config)):
        return
    missing = missing & dict(model.named_parameters(remove_duplicate=False)).keys() if missing else missing
    missing = {key for key in missing if not NOT_FOR_DECODING.fullmatch(key.rpartition(".")[2])}
    if body := required_among(model, missing):
        more = f" (and {len(body) - 1} more)" if len(body) > 1 else ""
        why = "the checkpoint lacks it" if load.quant_format else "transformers cannot read it from this checkpoint"
        raise errors.UnsupportedSetupError(
            f"{min(body)}{more} would be left at random values: {why}. Use a complete checkpoint in a covered format."
        )


HOOKS = (
    Hook("transformers.configuration_utils:PreTrainedConfig.from_dict", _keep_stored_config),
    Hook("transformers.modeling_utils:get_hf_quantizer", _get_quantizer),
    Hook("transformers.modeling_utils:maybe_load_adapters", _follow_adapter),
    Hook(PREPROCESS, _preprocess_model),
    after("transformers.modeling_utils:PreTrainedModel._finalize_model_loading", _refuse_random_weights),
)
