"""`from_pretrained` refuses a checkpoint whose quantized tensors it would not decode, with or without an engine."""

import functools
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import nn

from quantshard import core, scope
from quantshard.loading import undecoded
from quantshard.loading.load import sharded_load
from quantshard.loading.model_keys import ModelKeys, Target
from quantshard.patch import Hook, Patch, Proceed


def _check_settings(proceed: Proceed, quantization_config: object) -> object:
    """transformers' config classes drop the keys that they do not know."""
    if isinstance(quantization_config, dict) and not scope.is_disabled():
        quant_format = core.format_for(quantization_config)
        if isinstance(quant_format, core.LayerFormat):
            with suppress(core.NotCoveredError):  # transformers' own quantizer may cover it.
                quant_format.check(quantization_config)
    return proceed()


def _check_tensors(proceed: Proceed, model: nn.Module, state_dict: Any, **options: Any) -> object:
    config: Any = options.get("load_config")
    quantizer = config.hf_quantizer if config else options.get("hf_quantizer")
    has_decoder = bool(quantizer and quantizer.pre_quantized)
    is_v5 = config is not None
    # Packed layers check their own tensors. In transformers 4, nothing tells which keys a quantizer takes.
    if not (scope.is_disabled() or (has_decoder and (hasattr(quantizer, "packs_layers") or not is_v5))):
        files = options.get("checkpoint_files") or options.get("resolved_archive_file") or ()
        tensors = state_dict or _headers([files] if isinstance(files, str) else files)
        target_of = ModelKeys(model, config.weight_mapping or ()).target if is_v5 else _targets_in_v4(model)
        tensors = {key: tensor for key, tensor in tensors.items() if hasattr(tensor, "dtype")}
        undecoded.refuse_undecoded(model, tensors, target_of, has_decoder)
    return proceed()


def _headers(files: Iterable[str]) -> dict[str, Any]:
    """Each tensor, unread: torch maps a .bin file."""
    from transformers.modeling_utils import load_state_dict

    if (load := sharded_load()) and load.stored:
        return load.stored
    tensors: dict[str, Any] = {}
    for file in map(str, files):
        with suppress(Exception):  # The load itself says what is wrong with a file.
            tensors |= load_state_dict(file) if file.endswith(".bin") else core.index_files([file])
    return tensors


def _targets_in_v4(model: nn.Module) -> undecoded.TargetOf:
    prefix, keys = f"{model.base_model_prefix}.", functools.cache(model.state_dict)

    def target_of(key: str) -> Target:
        renamings = getattr(model, "_checkpoint_conversion_mapping", {}).items()
        names = key, prefix + key, key.removeprefix(prefix), *(re.sub(old, new, key) for old, new in renamings)
        return Target(next((name for name in names if name in keys()), key))

    return target_of


PATCH = Patch(
    module=__name__,
    symptom="Quantized tensors that no quantizer decodes, such as ModelOpt's FP8, are loaded as if they were weights",
    landed=("transformers.quantizers.quantizers_utils:check_quantized_tensors_are_decoded",),
    hooks=(
        Hook("transformers.quantizers.auto:AutoHfQuantizer.merge_quantization_configs", _check_settings),
        Hook("transformers.modeling_utils:PreTrainedModel._load_pretrained_model", _check_tensors),
    ),
)
