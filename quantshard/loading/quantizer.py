"""The quantizer that transformers is given for a `LayerFormat`. Its own ones each need a package of kernels."""

from torch import nn
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantshard.distributed import own_device
from quantshard.formats import NotCoveredError
from quantshard.loading.load import current_load


class StoredConfig(QuantizationConfigMixin):
    """A checkpoint's settings as they stand, so that saving writes the same."""

    def __init__(self, **settings: object) -> None:
        self.__dict__.update(settings)


class PackingQuantizer(HfQuantizer):
    """The layers are replaced later, in `packed_layers`, when the checkpoint's keys are known."""

    packs_layers = is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def update_device_map(self, device_map: object) -> object:
        return device_map or {"": own_device()}

    def _convert_model_for_quantization(self, model: nn.Module) -> None:
        """transformers makes a module of each of Llama 4's experts, even for a checkpoint that has them fused."""
        load = current_load.get()
        if not (load and load.stored) or any(".experts.0." in key for key in load.stored):
            super()._convert_model_for_quantization(model)

    def _process_model_before_weight_loading(self, model: nn.Module, **options: object) -> None:
        if (load := current_load.get()) and not load.engine:
            raise NotCoveredError()  # The engine's objection is the cause, and the stock load reports it.
