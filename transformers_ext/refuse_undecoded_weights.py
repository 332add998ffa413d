"""`from_pretrained` refuses a checkpoint whose quantized tensors it would not decode, with or without an engine."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import nn

from quantshard.formats import NotCoveredError, format_for
from quantshard.loading.headers import tensors_in
from quantshard.loading.load import sharded_load
from quantshard.mapping import undecoded
from quantshard.mapping.key_map import key_map_for
from quantshard.patching import Patch, before, scope


def _check_settings(quantization_config: object) -> None:
    """Checks the quantization config while it is a dict, since transformers' classes drop keys they do not know."""
    if isinstance(quantization_config, dict) and not scope.is_disabled():
        with suppress(NotCoveredError):  # transformers' own quantizer may cover it.
            if quant_format := format_for(quantization_config):
                quant_format.check(quantization_config)


def _check_tensors(model: nn.Module, state_dict: Any, **options: Any) -> None:
    """Raises if the checkpoint has quantized tensors that this load's quantizer would not decode."""
    config: Any = options.get("load_config")
    quantizer = config.hf_quantizer if config else options.get("hf_quantizer")
    has_decoder = bool(quantizer and quantizer.pre_quantized)
    # Packed layers check their own tensors. In transformers 4 (no `load_config`), a quantizer does not list its keys.
    if not (scope.is_disabled() or (has_decoder and (hasattr(quantizer, "packs_layers") or config is None))):
        files = options.get("checkpoint_files") or options.get("resolved_archive_file") or ()
        tensors = state_dict or _headers([files] if isinstance(files, str) else files)
        tensors = {key: tensor for key, tensor in tensors.items() if hasattr(tensor, "dtype")}
        undecoded.refuse_undecoded(key_map_for(model, config and (config.weight_mapping or ())), tensors, has_decoder)


def _headers(files: Iterable[str]) -> dict[str, Any]:
    """The checkpoint's tensors by key, without reading their data."""
    if (load := sharded_load()) and load.stored:
        return load.stored
    return {key: tensor for file in files for key, tensor in tensors_in(str(file)).items()}


PATCH = Patch(
    module=__name__,
    symptom="Quantized tensors that no quantizer decodes, such as ModelOpt's FP8, are loaded as if they were weights",
    landed=("transformers.quantizers.quantizers_utils:check_quantized_tensors_are_decoded",),
    hooks=(
        before("transformers.quantizers.auto:AutoHfQuantizer.merge_quantization_configs", _check_settings),
        before("transformers.modeling_utils:PreTrainedModel._load_pretrained_model", _check_tensors),
    ),
)
