"""How much later a Python process that imports no patched library starts under `quantshard run`."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

_ROUNDS = 100


def main() -> None:
    python, run = [sys.executable, "-c", "pass"], [str(Path(sys.executable).with_name("quantshard")), "run"]
    listing = subprocess.run([*run, "env", "-0"], capture_output=True, text=True, check=True).stdout
    inherited = dict(entry.split("=", 1) for entry in listing.split("\0") if entry)
    ways = {
        "unpatched": (python, dict(os.environ)),
        "a process that the command starts": (python, inherited),
        "the command itself, with run's own start": ([*run, *python], dict(os.environ)),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(_ROUNDS):  # In turns, so that all see the same machine.
        for name, (command, env) in ways.items():
            start = time.perf_counter()
            subprocess.run(command, env=env, check=True)
            seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        print(f"{name}: {1000 * statistics.median(times):.0f} ms")


if __name__ == "__main__":
    main()
