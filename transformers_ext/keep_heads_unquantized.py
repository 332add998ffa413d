"""bitsandbytes leaves a task head, and any layer that the checkpoint lacks, in 16 bits, so that they can be trained.

transformers skips only the layer of the model's last parameter, and misses even that one if the parameter is a bias.
The layers are added to the config's `llm_int8_skip_modules`, so that a saved copy of the model loads again.
"""

import copy
from typing import Any

from torch import nn

from quantshard.loading.from_pretrained import PREPROCESS
from quantshard.patching import Patch, before, scope

_QUANTIZED_LAYERS = ("Linear4bit", "Linear8bitLt")


def _is_bitsandbytes(quantizer: Any) -> bool:
    return bool(quantizer and quantizer.quantization_config.quant_method == "bitsandbytes" and not scope.is_disabled())


def _skip(quantizer: Any, model: nn.Module, layers: list[str]) -> None:
    """Adds `layers` to `llm_int8_skip_modules`, in a copy of the config, since the script may reuse its own."""
    config = copy.copy(quantizer.quantization_config)
    skipped = quantizer.get_modules_to_not_convert(model, config.llm_int8_skip_modules)
    config.llm_int8_skip_modules = sorted({*skipped, *layers})
    model.config.quantization_config = quantizer.quantization_config = config


def _skip_the_head(self: Any, model: nn.Module) -> None:
    """Skips the linear layers outside the base model, unless the model has output embeddings.

    That would be a language model, which may have large parts outside its base model.
    """
    quantizes = _is_bitsandbytes(self) and not self.pre_quantized
    if quantizes and self.quantization_config.llm_int8_skip_modules is None and model.get_output_embeddings() is None:
        body = set(model.base_model.modules())
        head = [path for path, each in model.named_modules() if isinstance(each, nn.Linear) and each not in body]
        if not set(head) <= set(self.get_modules_to_not_convert(model)):
            _skip(self, model, head)


def _restore_new_layers(model: nn.Module, load_config: Any, loading_info: Any) -> None:
    """Turns quantized layers that the checkpoint lacks back into `nn.Linear`, before they are initialized.

    transformers would give such a layer a float weight, or try to initialize its bytes, and then fail.
    """
    if _is_bitsandbytes(load_config.hf_quantizer):
        keys = loading_info.missing_and_mismatched() - model.all_tied_weights_keys.keys()
        layers = [key.removesuffix(".weight") for key in keys if key.endswith(".weight")]
        new = {path: each for path in layers if type(each := model.get_submodule(path)).__name__ in _QUANTIZED_LAYERS}
        for path, layer in new.items():
            plain = nn.Linear(layer.in_features, layer.out_features, False, "meta", load_config.dtype)
            plain.bias = layer.bias
            model.set_submodule(path, plain)
        if new:
            _skip(load_config.hf_quantizer, model, list(new))


PATCH = Patch(
    module=__name__,
    symptom="A classifier's head is quantized if it has a bias, and then fails or never trains",
    needs=("bitsandbytes",),
    fixed_in="transformers<5",
    landed=("transformers.quantizers.base:get_task_head_layers",),
    hooks=(
        before(PREPROCESS, _skip_the_head),
        before("transformers.modeling_utils:PreTrainedModel._finalize_model_loading", _restore_new_layers),
    ),
)
