"""`zero_to_fp32.py` refuses a checkpoint with quantized weights, which it would convert as if they were floats.

That script runs without quantshard, so the checkpoint itself has to stop it. The script looks up every name in
`frozen_param_shapes`, which resuming does not read. So the first name there is an error message, and the script's
`KeyError` shows it.
"""

import torch

from quantshard.formats import has_packed
from quantshard.patching import Hook, Patch, Proceed

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_MESSAGE = (
    "This checkpoint has quantized weights, which cannot be converted. Pass --exclude_frozen_parameters for the "
    "trained ones, or save the model with save_pretrained."
)


def _frozen_parameters(proceed: Proceed, self: torch.nn.Module, attr_func: object) -> object:
    entries = proceed()
    if attr_func != self._get_param_shape_func or not has_packed(self.module):
        return entries
    return type(entries)({_MESSAGE: torch.Size(), **entries})


PATCH = Patch(
    module=__name__,
    symptom="zero_to_fp32.py hands on packed bytes as weights",
    uses=(f"{_ENGINE}._get_param_shape_func",),
    landed=("deepspeed.checkpoint.constants:QUANTIZED_PARAM_NAMES",),
    hooks=(Hook(f"{_ENGINE}._get_zero_frozen_param_attributes", _frozen_parameters, saves=True),),
)
