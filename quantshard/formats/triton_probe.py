"""A trivial kernel that tells whether Triton works on this machine, apart from any fault in our own kernel."""

import torch
import triton
import triton.language as tl
from packaging.version import Version

_OLDEST = Version("3.4")
"""Earlier releases cannot compile the decoding kernel."""


@triton.jit
def _set_one(target: tl.tensor) -> None:
    tl.store(target, 1)


def run(device: torch.device) -> None:
    """Raise if Triton is too old, has no C compiler, or does not know this GPU."""
    if Version(triton.__version__) < _OLDEST:
        raise ImportError(f"the kernel needs Triton {_OLDEST} or later, but this is {triton.__version__}")
    with torch.cuda.device(device):
        _set_one[(1,)](torch.empty(1, dtype=torch.int32, device=device))
