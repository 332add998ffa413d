"""Backport: a quantized load compares the shapes of its unquantized tensors with the model's, as any other load does.

Before 5.23, transformers 5 skips that check whenever there is a quantizer. A classifier then keeps the checkpoint's
head, whatever `num_labels` and `ignore_mismatched_sizes` say.
"""

from typing import Any

from torch import Tensor, nn

from quantshard.formats import FLOATS
from quantshard.loading.v5 import SET_PARAMETER
from quantshard.patching import Hook, Patch, Proceed, scope


def _set_parameter(
    proceed: Proceed, model: nn.Module, target_name: str, param_value: Tensor, hf_quantizer: Any
) -> None:
    """Hides the quantizer for a tensor that it has nothing to do with, which turns transformers' own check on."""
    if hf_quantizer is None or scope.is_disabled() or hf_quantizer.param_needs_quantization(model, target_name):
        return proceed()
    # A quantizer's layers may rely on getting codes and scales in whatever shape the checkpoint has.
    is_scale = hf_quantizer.pre_quantized and "scale" in target_name.rpartition(".")[2]
    return proceed(hf_quantizer=None) if param_value.dtype in FLOATS and not is_scale else proceed()


PATCH = Patch(
    module=__name__,
    symptom="A quantized model silently keeps the checkpoint's head or embeddings, when asked for another size",
    fixed_in="transformers<5 or transformers>=5.23",
    hooks=(Hook(SET_PARAMETER, _set_parameter),),
)
