"""Clocks and memory readings for one rank. Sizes are in GiB."""

import itertools
import os
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

GIB = 2**30

_turns = itertools.count()


def wait_for_turn(reports: Path) -> None:
    """Only one run is measured at a time. A run may take several turns."""
    turn = next(_turns)
    (reports / f"{os.environ['RANK']}.ready{turn}").touch()
    while not (reports / f"go{turn}").exists():
        time.sleep(0.05)


def now() -> float:
    """The time at which the slowest rank got here."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    dist.barrier()
    return time.perf_counter()


def gpu_memory(stage: str) -> dict[str, float]:
    """What is held now, and the peaks since the last reading."""
    if not torch.cuda.is_available():
        return {}
    readings = {
        f"{stage}_held": torch.cuda.memory_allocated(),
        f"{stage}_peak": torch.cuda.max_memory_allocated(),
        f"{stage}_reserved": torch.cuda.max_memory_reserved(),
    }
    torch.cuda.reset_peak_memory_stats()
    return {key: round(value / GIB, 3) for key, value in readings.items()}


def evict(folder: Path) -> None:
    """Drop a checkpoint from the page cache."""
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _proc(name: str) -> dict[str, str]:
    return dict(line.split(":", 1) for line in Path("/proc/self", name).read_text().splitlines())


class HostWatch(threading.Thread):
    """Samples the growth of anonymous memory, and of mapped files, which is how a stock load reads."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._first = self._highest = self._sample()
        self._read = int(_proc("io")["rchar"])
        self.start()

    @staticmethod
    def _sample() -> list[int]:
        status = _proc("status")
        return [int(status[key].split()[0]) * 1024 for key in ("RssAnon", "RssFile")]

    def run(self) -> None:
        while True:
            self._highest = list(map(max, self._highest, self._sample()))
            time.sleep(0.02)

    def anonymous(self) -> float:
        return round((self._highest[0] - self._first[0]) / GIB, 3)

    def read(self) -> float:
        return round((int(_proc("io")["rchar"]) - self._read + self._highest[1] - self._first[1]) / GIB, 3)
