"""Finds the device that belongs to this rank."""

import os

import torch


def own_gpu_index(current: int, local_rank: int, count: int) -> int:
    """The GPU that the script has selected, or else the local rank's. Some launchers show each rank only one."""
    return current or max(local_rank, 0) % count


def own_device() -> torch.device:
    """This rank's accelerator, or the CPU."""
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    if hasattr(torch, "accelerator") and torch.accelerator.is_available():  # New in torch 2.6.
        kind = torch.accelerator.current_accelerator().type
    if kind in ("cpu", "mps"):
        return torch.device("cpu")
    backend, local_rank = getattr(torch, kind), int(os.environ.get("LOCAL_RANK", "0"))
    return torch.device(kind, own_gpu_index(backend.current_device(), local_rank, backend.device_count()))


def devices_in(device_map: object) -> set[torch.device | str]:
    """The devices that a `device_map` names. "disk" and the automatic modes stay strings."""
    own = own_device()
    devices: set[torch.device | str] = set()
    for value in device_map.values() if isinstance(device_map, dict) else [device_map]:
        if isinstance(value, int):
            devices.add(own if own.type == "cpu" else torch.device(own.type, value))
        elif value in ("disk", "auto", "balanced", "balanced_low_0", "sequential"):
            devices.add(str(value))
        else:
            device = torch.device(value)
            devices.add(own if device == torch.device(own.type) else device)
    return devices
