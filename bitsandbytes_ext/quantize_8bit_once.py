"""Backport: moving an 8-bit weight that is on the CPU does not quantize it a second time."""

import torch

from quantshard.patching import Hook, Patch, Proceed


def _quantize(proceed: Proceed, self: torch.nn.Parameter, device: torch.device) -> object:
    if self.dtype != torch.int8:
        return proceed()
    self.data = self.data.to(device)
    self.CB = None if self.CB is None else self.data
    self.SCB = None if self.SCB is None else self.SCB.to(device)
    return self


PATCH = Patch(
    module=__name__,
    symptom="An 8-bit weight on the CPU is quantized again whenever it is moved, which loses its scales",
    fixed_in="bitsandbytes>=0.48",
    hooks=(Hook("bitsandbytes.nn.modules:Int8Params._quantize", _quantize),),
)
