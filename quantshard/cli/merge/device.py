"""Chooses the device on which a merge computes, and sets up the threads that do."""

import contextlib
import os
from collections.abc import Callable
from contextvars import ContextVar

import torch

CPU = torch.device("cpu")
current = ContextVar("quantshard_merge_device", default=CPU)
"""Where blocks are computed. It is the CPU until the writing starts."""

_GPU_BYTES = 12 * 2**30
"""What the blocks of all threads need, with a margin."""


def choose() -> torch.device:
    """The first GPU, if it has room. Otherwise the CPU."""
    with contextlib.suppress(RuntimeError):  # On a full GPU, even CUDA's context fails.
        if torch.cuda.is_available() and torch.cuda.mem_get_info(0)[0] >= _GPU_BYTES:
            return torch.device("cuda", 0)
    return CPU


def warm_up(work: Callable[[torch.device], object]) -> None:
    """Start CUDA, and have it load the kernels that `work` uses. That takes seconds, but leaves Python free."""
    with contextlib.suppress(RuntimeError):  # The merge itself would report it.
        if (device := choose()) != CPU:
            work(device)


def thread_count(device: torch.device) -> int:
    """Each thread holds one block, so this bounds the memory. More threads on a GPU only wait for Python's lock."""
    return min(8 if device == CPU else 3, os.cpu_count() or 1)


def start_thread(device: torch.device, own_stream: bool) -> None:
    """Set up a thread that computes blocks. As it may have its `own_stream`, it hands others only tensors in RAM."""
    torch.set_num_threads(1)
    current.set(device)
    if device != CPU and own_stream:
        torch.cuda.set_stream(torch.cuda.Stream(device))


def host_buffer(size: int) -> torch.Tensor:
    """Bytes in RAM for a copy to or from the current device. For a GPU they are pinned, and torch reuses them."""
    return torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=current.get() != CPU)
