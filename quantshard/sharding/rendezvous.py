"""Lets ranks agree through the process group's key-value store, before they enter a collective.

A rank that waits in a collective cannot learn that a peer has failed. One that polls the store can.
"""

import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from itertools import zip_longest
from typing import Any

import torch.distributed as dist

from quantshard.errors import RankError
from quantshard.log import logger

_REPORT_SECONDS = 20.0
_REMINDER_SECONDS = 60.0
_LONGEST_LOAD_SECONDS = 1800.0
_POLL_SECONDS = 0.25

_numbers: Counter[str] = Counter()


def is_alone() -> bool:
    """torch's fake process group reports many ranks, but only this one exists."""
    return not dist.is_initialized() or dist.get_world_size() == 1 or dist.get_backend() == "fake"


def _store(prefix: str) -> Any:
    # torchrun's store outlives a restart of its workers.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"quantshard/{attempt}/{prefix}", dist.distributed_c10d._get_default_store())


def _keys(prefix: object) -> list[str]:
    return [f"{prefix}/{rank}" for rank in range(dist.get_world_size())]


def _absent(store: Any, keys: list[str]) -> list[int]:
    return [rank for rank, key in enumerate(keys) if not store.check([key])]


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.0002
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.2, 0.02)
    return True


class Agreement:
    """The ranks' common view of one load: they pass its steps together, or all fail with the first cause."""

    def __init__(self) -> None:
        self._store: Any = None
        self._step = 0
        self._last_poll = 0.0

    @property
    def started(self) -> bool:
        return self._store is not None

    def _start(self) -> Any:
        if self._store is None:
            self._store = _store(f"load{_numbers['load']}")
            _numbers["load"] += 1
        return self._store

    def _withdraw(self, *keys: str) -> None:
        """The other ranks are not in this load, so it does not count."""
        for key in keys:
            self._store.delete_key(key)
        self._store, self._step = None, 0
        _numbers["load"] -= 1

    def exchange(self, payload: Any, patience: float | None = None) -> list[Any]:
        """Every rank's payload. With `patience`, an empty list if some rank has not come in that many seconds."""
        if is_alone():
            return [payload]
        store, keys = self._start(), _keys(self._step)
        self._step += 1
        store.set(keys[dist.get_rank()], json.dumps(payload))

        def all_came() -> bool:
            if store.check(keys):
                return True
            self.raise_if_failed()
            return False

        deadline = time.monotonic() + max(store.timeout.total_seconds(), _LONGEST_LOAD_SECONDS)
        while not _wait_until(all_came, patience or _REMINDER_SECONDS):
            if patience:
                self._withdraw(keys[dist.get_rank()])
                return []
            message = (
                f"rank {dist.get_rank()} is waiting for ranks {_absent(store, keys)} in from_pretrained. "
                "To load a model on some ranks only, do it inside `with quantshard.disabled():`."
            )
            if time.monotonic() > deadline:
                raise RankError(message)
            logger.warning("quantshard: %s", message)
        return [json.loads(value) for value in store.multi_get(keys)]

    def require_same(self, what: str, facts: Mapping[str, Any], patience: float | None = None) -> None:
        """Raise on every rank unless all hold the same facts. The facts travel only if their digests differ."""
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
        digests = self.exchange(digest, patience)
        if len(set(digests)) <= 1:
            return
        usual = digests.index(Counter(digests).most_common(1)[0][0])
        odd = next(rank for rank, other in enumerate(digests) if other != digests[usual])
        views = self.exchange(facts if dist.get_rank() in (usual, odd) else None)
        ours, theirs = views[usual], views[odd]
        key = min(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
        raise RankError(
            f"rank {odd} and rank {usual} have different {what}: {key} is {theirs.get(key, 'absent')} on rank {odd} "
            f"and {ours.get(key, 'absent')} on rank {usual}"
        )

    def raise_if_failed(self) -> None:
        if self.started and time.monotonic() - self._last_poll > _POLL_SECONDS:
            self._last_poll = time.monotonic()
            if self._store.check(["failure"]):
                raise RankError(self._store.get("failure").decode())

    def fail(self, error: Exception, peers_expected: bool) -> Exception:
        """Tell the other ranks about `error`, and return the exception that this rank should raise."""
        if is_alone():
            return error
        rank, kind = dist.get_rank(), type(error).__name__
        cause = str(error) if isinstance(error, RankError) else f"rank {rank} failed to load: {kind}: {error}"
        # If the store's host has exited, there is nobody left to tell.
        with suppress(dist.DistError):
            store, keys = self._start(), _keys("left")
            store.compare_set("failure", "", cause)
            store.set(keys[rank], kind)
            # The store may live in this process, so stay until the others have read the cause.
            if _wait_until(lambda: store.check(keys), _REPORT_SECONDS):
                same_everywhere = len(set(store.multi_get(keys))) == 1
                store.set(f"read/{rank}", "")
                if rank == 0:
                    _wait_until(lambda: store.check(_keys("read")), _REPORT_SECONDS)
                if same_everywhere:
                    return error  # Keeps a script's `except ImportError:` fallback working.
            elif not peers_expected and len(_absent(store, _keys(0))) == len(keys):
                self._withdraw("failure", keys[rank])
                return error
        return error if isinstance(error, RankError) else RankError(cause)


current_agreement: ContextVar[Agreement | None] = ContextVar("quantshard_agreement", default=None)


def meet(purpose: str, payload: Any = None) -> list[Any]:
    """Wait for every rank to come for the same `purpose`, and return their payloads.

    This guards collectives that we add to calls which a script might make on one rank alone.
    """
    if is_alone():
        return [payload]
    agreement = current_agreement.get()
    arrivals = agreement.exchange([purpose, payload]) if agreement else _meet_briefly(purpose, payload)
    for rank, (other, _) in enumerate(arrivals):
        if other != arrivals[0][0]:
            raise RankError(f"rank 0 wants to {arrivals[0][0]} while rank {rank} wants to {other}")
    return [payload for _, payload in arrivals]


def meet_over(purpose: str, names: list[str]) -> None:
    """`meet`, before a collective that would mix up tensors unless every rank brings the same ones."""
    first, *others = meet(purpose, names)
    for rank, other in enumerate(others, 1):
        for ours, theirs in zip_longest(first, other, fillvalue="nothing"):
            if ours != theirs:
                raise RankError(
                    f"rank 0 needs {ours} while rank {rank} needs {theirs}. All ranks must use a sharded model's "
                    "parameters in the same order: loop over `sorted(names)`, not over a set."
                )


def _meet_briefly(purpose: str, payload: Any) -> list[Any]:
    seconds = float(os.environ.get("QUANTSHARD_WAIT_SECONDS", "45"))
    while True:  # Pass over meetings that were given up before this rank came.
        store = _store(f"meeting{_numbers['meeting']}")
        _numbers["meeting"] += 1
        if not store.check(["outcome"]):
            break
    keys = _keys("came")
    store.set(keys[dist.get_rank()], json.dumps([purpose, payload]))
    _wait_until(lambda: store.check(keys) or store.check(["outcome"]), seconds)
    absent = [] if store.check(keys) else _absent(store, keys)
    # The first rank to stop waiting decides for all.
    absent = json.loads(store.compare_set("outcome", "", json.dumps(absent)))
    if absent:
        raise RankError(
            f"It takes every rank to {purpose}, but ranks {absent} did not come within {seconds:g} s "
            "(QUANTSHARD_WAIT_SECONDS). Make this call on all ranks, or keep the model whole by loading it inside "
            "`with quantshard.disabled():`."
        )
    return [json.loads(value) for value in store.multi_get(keys)]
