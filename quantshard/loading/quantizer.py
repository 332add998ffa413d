"""The quantizer that transformers gets for a format with `PackedLinear` layers.

Its own quantizers for those formats each need a package of kernels. `register_quantizer` refuses their names, and
would replace them for unsharded loads too, so `stock_or_packed` passes this one in for one load.
"""

from torch import nn
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantshard.distributed import own_device
from quantshard.formats import NotCoveredError
from quantshard.loading.load import current_load


class StoredConfig(QuantizationConfigMixin):
    """A checkpoint's quantization settings, unchanged, so that saving writes the same."""

    def __init__(self, **settings: object) -> None:
        self.__dict__.update(settings)


class PackingQuantizer(HfQuantizer):
    """It replaces no layer itself. `packed_layers` does that once the checkpoint's keys are known."""

    packs_layers = is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def update_device_map(self, device_map: object) -> object:
        return device_map or {"": own_device()}

    def _convert_model_for_quantization(self, model: nn.Module) -> None:
        """Let transformers split Llama 4's experts into modules only if the checkpoint has them so."""
        load = current_load.get()
        if not (load and load.stored) or any(".experts.0." in key for key in load.stored):
            super()._convert_model_for_quantization(model)

    def _process_model_before_weight_loading(self, model: nn.Module, **options: object) -> None:
        if (load := current_load.get()) and not load.engine:
            raise NotCoveredError()  # The stock load reports why the engine could not take this one.
