"""Runs Python once with each Triton release in requirements/triton.txt: python -m tools.each_triton FOLDER ARGUMENTS

Each release is installed under FOLDER only while it runs, since it takes most of a gigabyte.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_PINS = Path(__file__).parents[1] / "requirements/triton.txt"


def passes(pin: str, folder: Path, arguments: list[str]) -> bool:
    with tempfile.TemporaryDirectory(dir=folder) as site:
        install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", site, pin]
        subprocess.run([sys.executable, "-m", *install], check=True)
        env = {**os.environ, "PYTHONPATH": site, "TRITON_CACHE_DIR": f"{site}/cache"}
        result = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    print(pin, result.stdout, result.stderr, sep="\n", flush=True)
    return not result.returncode


def main(folder: Path, arguments: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    pins = [line for line in _PINS.read_text().splitlines() if not line.startswith("#")]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outcomes = list(pool.map(lambda pin: passes(pin, folder, arguments), pins))
    if failed := [pin for pin, outcome in zip(pins, outcomes, strict=True) if not outcome]:
        raise SystemExit(f"failed with {', '.join(failed)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
