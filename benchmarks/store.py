"""The key-value store's work for one load, with threads for ranks: python -m benchmarks.store [WORLD ...]

The store and the meetings are real. No tensor is read, so the time is what a load spends on agreeing.
"""

import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from quantshard.distributed import rendezvous
from quantshard.distributed.rendezvous import Rendezvous, barrier, current_rendezvous, require_same_order
from quantshard.patching import patcher

# Llama-2-70B: its tensors, and the buckets in which double quantization exchanges their scales.
TENSORS, BUCKETS = 723, 160


class _CountingStore:
    def __init__(self, store: Any, work: Counter[str]) -> None:
        self._store, self._work = store, work

    def __getattr__(self, name: str) -> Any:
        def call(*args: Any) -> Any:
            result = getattr(self._store, name)(*args)
            self._work["calls"] += 1
            self._work["bytes"] += sum(len(part) for part in (*args, result) if isinstance(part, str | bytes))
            return result

        return call


class _SimulatedRank(Rendezvous):
    def __init__(self, store: Any, rank: int, world: int) -> None:
        super().__init__()
        self._seat = store, rank, world
        self.work: Counter[str] = Counter()

    def store_and_rank(self) -> tuple[Any, int, int]:
        return self._seat

    def _store(self, prefix: str) -> Any:
        return _CountingStore(super()._store(prefix), self.work)


def measure(world: int, buckets: int = BUCKETS) -> dict[str, float]:
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(minutes=5), wait_for_workers=False)
    # Opening hundreds of connections takes minutes, so all but the first rank share one.
    own, shared = (dist.TCPStore("127.0.0.1", server.port) for _ in range(2))
    ranks = [_SimulatedRank(shared if rank else own, rank, world) for rank in range(world)]
    facts = {f"model.layers.{index}.mlp.down_proj.weight": "BF16 [8192, 28672]" for index in range(TENSORS)}
    together = threading.Barrier(world)

    def load(rank: _SimulatedRank) -> None:
        current_rendezvous.set(rank)
        together.wait()
        for what in ("patches or settings", "checkpoints", "parameters"):
            rank.require_same(what, facts)
        for _ in range(buckets):
            barrier("exchange scales", ["a tensor (28672 bytes per rank)"] * 4, require_same_order)
        rank.exchange("finish the load")

    start, keys = time.perf_counter(), server.num_keys()
    with patcher.overriding(rendezvous, is_single_process=lambda: False), ThreadPoolExecutor(world) as pool:
        list(pool.map(load, ranks))
    work = sum((rank.work for rank in ranks), Counter())
    return {**work, "keys_left": server.num_keys() - keys, "seconds": round(time.perf_counter() - start, 1)}


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or ["64", "512"]):
        print(size, "ranks:", measure(size), flush=True)
