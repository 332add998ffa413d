"""Backport: sub-models of a model that will be quantized do not enter `zero.Init`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from quantshard.engines.zero3 import engine as zero3
from quantshard.loading.zero_init import skip_zero_init
from quantshard.patching import Hook, Patch, Proceed, scope


@contextmanager
def _build_empty(proceed: Proceed) -> Iterator[None]:
    """Turns `zero.Init` off while transformers builds the model on the meta device."""
    # Under ZeRO-3, from_pretrained builds on the meta device only when it is going to quantize.
    with proceed(), skip_zero_init() if zero3.ZERO3.is_configured() and not scope.is_disabled() else nullcontext():
        yield


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3, a quantized composite model fails with 'Cannot copy out of meta tensor'",
    links=("huggingface/transformers#34395", "huggingface/transformers#34378"),
    needs=("deepspeed", "accelerate"),
    fixed_in="transformers>=4.47",
    hooks=(Hook("transformers.modeling_utils:init_empty_weights", _build_empty),),
)
