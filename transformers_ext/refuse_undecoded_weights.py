"""`from_pretrained` refuses a checkpoint whose quantized tensors it would not decode, with or without an engine."""

from contextlib import suppress
from typing import Any

from torch import nn

from quantshard.formats import NotCoveredError, format_for
from quantshard.loading.headers import checkpoint_tensors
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
        tensors = checkpoint_tensors(state_dict, options)
        undecoded.refuse_undecoded(key_map_for(model, config and (config.weight_mapping or ())), tensors, has_decoder)


PATCH = Patch(
    module=__name__,
    symptom="Quantized tensors that no quantizer decodes, such as ModelOpt's FP8, are loaded as if they were weights",
    landed=("transformers.quantizers.quantizers_utils:check_quantized_tensors_are_decoded",),
    hooks=(
        before("transformers.quantizers.auto:AutoHfQuantizer.merge_quantization_configs", _check_settings),
        before("transformers.modeling_utils:PreTrainedModel._load_pretrained_model", _check_tensors),
    ),
)
