"""The engine's cast to bf16 or fp16 leaves packed 4-bit weights alone, whatever dtype stores them."""

from collections.abc import Iterator

import torch

from quantshard import errors
from quantshard.engines.zero3 import engine as zero3
from quantshard.formats import has_packed, is_packed
from quantshard.nn import prepare_layers
from quantshard.patching import Hook, Patch, Proceed, before


def _configure_model(proceed: Proceed, self: torch.nn.Module, model: torch.nn.Module) -> None:
    """Refuses the ZeRO-3 options that would corrupt packed weights, and hides them from the cast as integers."""
    if self.zero_optimization_partition_weights() and has_packed(model):
        zero3.refuse_lossy_options(vars(self._config.zero_config))
        zero3.refuse_mics_on_a_gpu(vars(self._config.zero_config))
        prepare_layers(model)
    with zero3.as_integers(model.parameters()):
        proceed()


def _refuse_tensor_parallelism(model: torch.nn.Module) -> None:
    if has_packed(model):
        raise errors.UnsupportedSetupError(zero3.NO_AUTOTP)


def _tensors_to_keep_in_fp32(proceed: Proceed) -> Iterator[object]:
    return (entry for entry in proceed() if not is_packed(entry[1]))


PATCH = Patch(
    module=__name__,
    symptom="Packed 4-bit weights are cast as numbers when their storage dtype is not the training dtype",
    links=("huggingface/transformers#30770",),
    landed=("deepspeed.runtime.engine:DeepSpeedEngine._validate_zero3_packed_weights",),
    hooks=(
        Hook(zero3.CONFIGURE_MODEL, _configure_model),
        before("deepspeed:tp_model_init", _refuse_tensor_parallelism, "deepspeed>=0.16.4"),
        before(
            "deepspeed.runtime.engine:DeepSpeedEngine._configure_tensor_parallel",
            _refuse_tensor_parallelism,
            "deepspeed>=0.17",
        ),
        Hook("deepspeed.runtime.keep_in_fp32:tensors_to_keep_in_fp32", _tensors_to_keep_in_fp32, "deepspeed>=0.20.3"),
    ),
)
