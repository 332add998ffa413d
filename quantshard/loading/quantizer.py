"""The quantizer that transformers gets for a format with `PackedLinear` layers.

Its own quantizers for those formats each need a package of kernels. `register_quantizer` refuses their names, and
would replace them for unsharded loads too, so `stock_or_packed` passes this one in for one load.
"""

import copy
from typing import Any

from torch import nn
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantshard.checkpoint import is_one_byte
from quantshard.distributed import own_device
from quantshard.formats import NotCoveredError, Settings
from quantshard.loading.load import current_load


class StoredConfig(QuantizationConfigMixin):
    """A checkpoint's quantization settings. Its attributes include the `implied` ones, which saving leaves out."""

    __slots__ = ("_as_stored", "modelopt_file")  # Not among the settings.

    def __init__(self, stored: Settings, implied: Settings, modelopt_file: bytes | None = None) -> None:
        self.__dict__.update(copy.deepcopy({**stored, **implied}))
        self._as_stored = {key: stored.get(key) for key in implied if implied[key] != stored.get(key)}
        self._as_stored.pop("quant_method", None)  # transformers refuses a config without it.
        self.modelopt_file = modelopt_file

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict() | self._as_stored
        return {key: value for key, value in fields.items() if value is not None or key not in self._as_stored}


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
        if load and load.is_in_modelopt_file and load.stored and not any(map(is_one_byte, load.stored.values())):
            raise NotCoveredError()  # A 16-bit copy, which has kept that file.
