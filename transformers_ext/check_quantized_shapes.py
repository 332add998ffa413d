"""`from_pretrained` refuses a quantized weight that does not have its layer's size, with or without an engine.

transformers exempts quantized parameters from its own check, since packing changes their shape.
"""

from typing import Any

from quantshard.loading.from_pretrained import POSTPROCESS
from quantshard.nn import quantized_weights
from quantshard.patching import Patch, before, scope


def _check_shapes(model: Any) -> None:
    if scope.is_disabled() or getattr(model, "_tp_size", None):  # With tensor parallelism, ranks have parts of layers.
        return
    for weight in (each for each in quantized_weights(model) if not each.is_stack):
        layer, found = weight.module, weight.decoder.shape
        if hasattr(layer, "in_features") and found != (expected := (layer.out_features, layer.in_features)):
            raise ValueError(
                f"{weight.key} has shape {found} in the checkpoint, but the model needs {expected}. For a new layer "
                "of that size, name it in llm_int8_skip_modules and pass ignore_mismatched_sizes=True."
            )


PATCH = Patch(
    module=__name__,
    symptom="A bitsandbytes layer silently keeps the checkpoint's size, when the config asks for another",
    needs=("bitsandbytes",),
    landed=("transformers.quantizers.base:HfQuantizer._check_weight_shapes",),
    hooks=(before(POSTPROCESS, _check_shapes),),
)
