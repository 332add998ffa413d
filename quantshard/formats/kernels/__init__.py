"""The Triton kernels that dequantize weights. Triton is optional, so import them only if `has_triton`."""

import functools
import importlib

import torch

from quantshard import log


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Whether Triton works on this device. Only a trivial kernel is tried, so that an error in ours is raised."""
    try:
        if device.type == "cuda":
            importlib.import_module("quantshard.formats.kernels.probe").run(device)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:
        log.warn_once(
            f"weights are decoded in plain torch or by bitsandbytes, which is slower. Triton failed: {error!r}"
        )
        return False
    return device.type == "cuda"
