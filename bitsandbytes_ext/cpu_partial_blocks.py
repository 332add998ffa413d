"""The CPU dequantizes a 4-bit weight correctly even if its rows end in the middle of a block.

Blocks continue from one row into the next, but the AVX-512 kernel starts a new block with each row. So it is given the
`[rows, columns]` weight as `[1, rows * columns]`.
"""

import ctypes
import functools

from quantshard.patching import Hook, Patch, Proceed

_KERNELS = ("cdequantize_blockwise_cpu_nf4_", "cdequantize_blockwise_cpu_fp4_")


def _get_kernel(proceed: Proceed, name: str) -> object:
    return functools.partial(_dequantize, proceed()) if name.startswith(_KERNELS) else proceed()


def _dequantize(kernel: Proceed, *arguments: ctypes.c_longlong) -> None:
    *pointers, blocksize, rows, columns = arguments
    if columns.value % blocksize.value:
        rows, columns = ctypes.c_longlong(1), ctypes.c_longlong(rows.value * columns.value)
    kernel(*pointers, blocksize, rows, columns)


PATCH = Patch(
    module=__name__,
    symptom="With AVX-512, the CPU decodes a 4-bit layer wrongly unless its input width is a multiple of 64",
    fixed_in="bitsandbytes<0.49",
    landed=("bitsandbytes.backends.cpu.ops:_rows_for_kernel",),
    hooks=(Hook("bitsandbytes.cextension:BNBNativeLibrary.__getattr__", _get_kernel),),
)
