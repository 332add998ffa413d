"""Launches a Triton kernel without the binding and hashing of its arguments that `kernel[grid]` repeats each time."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from packaging.version import Version
from torch import Tensor

_TAKES_CONSTANTS = Version(triton.__version__).release >= (3, 3)
"""Whether a compiled kernel is called with its compile-time arguments too."""
_NO_HOOKS = None, None, None
"""The launch's metadata and two hooks, which serve Triton's own profiler."""


class Launcher:
    """A kernel with fixed compile-time `constants`, which may include Triton's options such as `num_warps`.

    The kernel's parameters are its output, its inputs, integers and then the constants. It must cast the pointer of an
    input whose dtype varies, and list the integers, which have 32 bits, in `do_not_specialize`. A constant `HAS_BF16`
    is turned off on a GPU without instructions for bfloat16.
    """

    def __init__(self, kernel: Any, **constants: object) -> None:
        self._kernel, self._constants = kernel, constants
        self._trailing = [constants[name] for name in kernel.arg_names if name in constants and _TAKES_CONSTANTS]
        self._compiled: dict[tuple[object, ...], Any] = {}

    def compile(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> Any:
        """The kernel for the current GPU, and for these tensors' dtypes and alignment. It launches nothing."""
        constants, target = self._constants, triton.runtime.driver.active.get_current_target()
        if "HAS_BF16" in constants and target.backend == "cuda" and target.arch < 80:
            constants = constants | {"HAS_BF16": False}
        # A fused multiply-add would leave out a rounding that the formats' own decoders make.
        return self._kernel.run(*tensors, *numbers, grid=None, warmup=True, enable_fp_fusion=False, **constants)

    def __call__(self, grid: tuple[int, int, int], tensors: Sequence[Tensor], numbers: Sequence[int]) -> None:
        """Run the kernel on the current stream of the GPU that has all `tensors`."""
        device = tensors[0].get_device()
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self(grid, tensors, numbers)
        pointers = [each.data_ptr() for each in tensors]
        key = device, tensors[0].dtype, *[each % 16 == 0 for each in pointers]
        if (kernel := self._compiled.get(key)) is None:
            kernel = self._compiled[key] = self.compile(tensors, numbers)
        run, stream = kernel.run, torch._C._cuda_getCurrentRawStream(device)  # Reading `run` loads the kernel.
        run(*grid, stream, kernel.function, kernel.packed_metadata, *_NO_HOOKS, *pointers, *numbers, *self._trailing)
