"""A trivial kernel that tells whether Triton works on this machine, apart from any fault in our own kernels."""

import torch
import triton
import triton.language as tl

from quantshard.formats.kernels.launcher import Launcher


@triton.jit
def _store(target: tl.tensor, VALUE: tl.constexpr) -> None:
    tl.store(target, VALUE)


def run(device: torch.device) -> None:
    """Raise if Triton has no C compiler, does not know this GPU, or cannot be launched as we do it."""
    Launcher(_store, VALUE=1)((1, 1, 1), [torch.empty(1, dtype=torch.int32, device=device)], ())
