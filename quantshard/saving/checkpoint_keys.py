"""Saves a model with packed layers under the keys of the checkpoint that it came from.

transformers would apply its renamings in reverse. That gives other keys for DeepSeek-V4, and cannot restore the
tensors of layers that it joins.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantshard.errors import UnsupportedSetupError
from quantshard.formats import MODELOPT_FILE
from quantshard.nn import CHECKPOINT_KEYS, quantized_weights
from quantshard.patching import Hook, Proceed, after, before, for_saving


def _revert_conversion(proceed: Proceed, model: nn.Module, state_dict: Mapping[str, Tensor]) -> object:
    if not (origins := vars(model).get(CHECKPOINT_KEYS)):
        return proceed()
    remaining, restored = dict(state_dict), {}
    for stored_key, own in origins.items():
        if isinstance(own, str) and own in remaining:
            restored[stored_key] = remaining.pop(own)
        elif not isinstance(own, str) and own[0] in remaining:
            restored[stored_key] = torch.stack([remaining.pop(key) for key in own])
    return restored | proceed(state_dict=remaining)


def _refuse_own_keys(self: nn.Module, save_original_format: bool = True) -> None:
    """Layers that transformers joins have no keys of the model's own under which they could be loaded again."""
    if not save_original_format and any(
        "gate_up_proj.up_proj." in key for weight in quantized_weights(self) for key in weight.stored_keys
    ):
        raise UnsupportedSetupError(
            "This model's gate and up projections are quantized apart, and can only be saved so. Leave out "
            "save_original_format=False."
        )


def _save_modelopt_file(self: Any, save_directory: str) -> None:
    """Write ModelOpt's own file again beside config.json, since some servers read only that."""
    if content := getattr(getattr(self, "quantization_config", None), "modelopt_file", None):
        Path(save_directory, MODELOPT_FILE).write_bytes(content)


HOOKS = for_saving(
    Hook("transformers.modeling_utils:revert_weight_conversion", _revert_conversion),
    before("transformers.modeling_utils:PreTrainedModel.save_pretrained", _refuse_own_keys),
    after("transformers.configuration_utils:PreTrainedConfig.save_pretrained", _save_modelopt_file),
)
