"""Starts ranks on this machine, for the tests and benchmarks: on its GPUs, sharing one GPU, or on the CPU."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import IO

import torch


def rank_environments(world: int, gpus: int | None = None) -> list[dict[str, str]]:
    """The environment variables for each of `world` ranks, with a free local port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    gpus = torch.cuda.device_count() if gpus is None else gpus
    environments = []
    for rank in range(world):
        env = {"RANK": rank, "WORLD_SIZE": world, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        env |= {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": world, "LOCAL_SIZE": world, "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"OMP_NUM_THREADS": max(1, (os.cpu_count() or 1) // world) if gpus else 1}
        if not gpus:
            env |= {"DS_ACCELERATOR": "cpu"}
        elif gpus < world:
            # NCCL accepts several ranks on one card only if each claims to be another host.
            env |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "LOCAL_SIZE": 1, "NCCL_HOSTID": f"rank{rank}"}
            env |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
        environments.append({key: str(value) for key, value in env.items()})
    return environments


def start(
    world: int, arguments: Sequence[str], env: Mapping[str, str] | None = None, output: IO[bytes] | None = None
) -> list[subprocess.Popen[bytes]]:
    """Starts `python *arguments` once for each rank."""
    return [
        subprocess.Popen(
            [sys.executable, *arguments], env={**os.environ, **own, **(env or {})}, stdout=output, stderr=output
        )
        for own in rank_environments(world)
    ]


def stop(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    for rank in ranks:
        rank.kill()
        rank.wait()


def run(
    world: int,
    arguments: Sequence[str],
    seconds: float,
    env: Mapping[str, str] | None = None,
    output: IO[bytes] | None = None,
) -> bool:
    """Starts the ranks, and returns whether they all succeeded within `seconds`."""
    return finish(start(world, arguments, env, output), seconds)


def finish(ranks: Sequence[subprocess.Popen[bytes]], seconds: float) -> bool:
    """Waits for the ranks, stops any that remain, and returns whether they all succeeded within `seconds`."""
    deadline = time.monotonic() + seconds
    try:
        while time.monotonic() < deadline:
            codes = [rank.poll() for rank in ranks]
            if any(codes) or None not in codes:
                time.sleep(1 if any(codes) else 0)  # Lets the others print their errors.
                return not any(codes)
            time.sleep(0.1)
        return False
    finally:
        stop(ranks)
