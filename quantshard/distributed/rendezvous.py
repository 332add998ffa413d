"""Lets ranks agree through the process group's key-value store, before they enter a collective.

A rank that waits in a collective cannot learn that a peer has failed. One that polls the store can.
"""

import functools
import hashlib
import json
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from itertools import zip_longest
from typing import Any

import torch.distributed as dist

from quantshard.distributed.store_barrier import AbsentError, StoreBarrier
from quantshard.errors import RankError
from quantshard.log import logger

LOAD = "load"
_FAILED = "report a failure"
_REPORT_SECONDS = 20.0
_LONGEST_STEP_SECONDS = 1800.0
_POLL_SECONDS = 0.25

Conclude = Callable[[list[Any]], object]

_reports: list[threading.Thread] = []


def is_single_process() -> bool:
    """torch's fake process group reports many ranks, but only this one exists."""
    return not dist.is_initialized() or dist.get_world_size() == 1 or dist.get_backend() == "fake"


def wait_seconds() -> float | None:
    """The user's timeout for a call that takes every rank, if one is set."""
    value = os.environ.get("QUANTSHARD_WAIT_SECONDS")
    return float(value) if value else None


class Rendezvous:
    """One task that takes all ranks, such as a load. They pass its steps together, or all fail with one cause."""

    def __init__(self, task: str = LOAD, load_group: dist.ProcessGroup | None = None) -> None:
        self._task, self._group = task, load_group
        self.token = ""
        """The token of the task's first barrier, which names it in the store. Empty until then."""
        self._all_know = False
        self._last_poll = 0.0

    def store_and_rank(self) -> tuple[dist.Store, int, int]:
        """The store, this rank's index and the number of ranks."""
        store = dist.distributed_c10d._get_default_store()
        if self._group is not None:
            store = dist.PrefixStore(str(dist.get_process_group_ranks(self._group)), store)
        return store, dist.get_rank(self._group), dist.get_world_size(self._group)

    def exchange(self, purpose: str, payload: object = None, conclude: Conclude = any, timeout: float = 0) -> Any:
        """Wait for all ranks, and return `conclude(payloads)`.

        `conclude` runs on rank 0, and its `RankError` is raised on every rank. With a `timeout`, the result is None
        if some rank has not come in that many seconds.
        """
        if is_single_process():
            return conclude([payload])
        store_barrier = self._barrier(bool(self.token), timeout)
        try:
            outcome = store_barrier.wait([purpose, payload], functools.partial(_decide, conclude))
        except AbsentError as error:
            if timeout:
                return None
            absent, (why, cause) = error.args
            outcome = {"error": cause[0] if why == _FAILED else self._absence(absent, store_barrier.seconds)}
        except dist.DistError as error:
            outcome = {"error": self._lost_peer(error)}
        if "error" in outcome:
            self._all_know = True
            raise RankError(outcome["error"])
        self.token = self.token or store_barrier.token
        return outcome["result"]

    def require_same(self, what: str, facts: Mapping[str, object], timeout: float = 0) -> None:
        """Raise on every rank unless all have the same `facts`. Those are sent only if their digests differ."""
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
        if pair := self.exchange(f"compare {what}", digest, _usual_and_odd, timeout):
            describe = functools.partial(_raise_difference, what, *pair)
            self.exchange(f"compare {what}", facts if self.store_and_rank()[1] in pair else None, describe)

    def raise_if_failed(self) -> None:
        """Raise if another rank has reported a failure. It is cheap enough to call for each tensor."""
        if self.token and time.monotonic() - self._last_poll > _POLL_SECONDS:
            self._last_poll = time.monotonic()
            if (store := self._store("failures")).check([self.token]):
                raise RankError(store.get(self.token).decode())

    def fail(self, error: Exception, peers_expected: bool = True) -> Exception:
        """Tell the other ranks about `error`, and return the exception that this rank should raise."""
        if self._all_know or is_single_process():
            return error
        kind = type(error).__name__
        if isinstance(error, RankError):
            cause = str(error)
        elif _is_lost_peer(error):
            cause, kind = self._lost_peer(error), RankError.__name__
        else:
            cause = f"rank {dist.get_rank()} failed to {self._task}: {kind}: {error}"
        outcome: dict[str, Any] = {}
        with suppress(dist.DistError):  # If the store's host has exited, there is nobody left to tell.
            if self.token:
                cause = self._store("failures").compare_set(self.token, "", cause).decode()
            outcome = self._report([cause, kind], stay=peers_expected and not self.token)
        if outcome.get("alike", not peers_expected) and kind != RankError.__name__:
            return error  # Keeps a script's `except ImportError:` fallback working.
        return error if isinstance(error, RankError) else RankError(cause)

    def _report(self, failure: list[str], stay: bool) -> dict[str, Any]:
        """Post a failure in a thread, so that this rank can raise soon and late ranks still hear of it."""
        store_barrier, outcome = self._barrier(False, 0 if stay else _REPORT_SECONDS), {}

        def attend() -> None:
            with suppress(AbsentError, dist.DistError):
                outcome.update(store_barrier.wait([_FAILED, failure], functools.partial(_decide, any)))

        _reports.append(thread := threading.Thread(target=attend, daemon=True))
        thread.start()
        thread.join(_REPORT_SECONDS if stay else None)
        return outcome

    def _store(self, prefix: str) -> dist.Store:
        return dist.PrefixStore(f"quantshard/{prefix}", self.store_and_rank()[0])

    def _barrier(self, inside: bool, timeout: float) -> StoreBarrier:
        """A barrier for a step `inside` the task, or for entering it and reporting failures, which use other keys."""
        store, rank, world = self.store_and_rank()
        while _reports and self._task == LOAD:  # An earlier load's report comes first.
            _reports.pop().join()
        seconds = store.timeout.total_seconds()
        if self.token or self._task == LOAD:
            seconds = max(seconds, _LONGEST_STEP_SECONDS)
        elif (chosen := wait_seconds()) is not None:
            seconds = chosen

        def remind(absent: list[int], waited: float) -> None:
            if not timeout:
                logger.warning("quantshard: %s", self._absence(absent, waited))

        channel = "steps" if inside else "loads" if self._task == LOAD else "calls"
        interrupt = self.raise_if_failed if inside else lambda: None
        return StoreBarrier(self._store(channel), rank, world, timeout or seconds, remind, interrupt)

    def _absence(self, ranks: list[int], seconds: float) -> str:
        """The message for ranks that have not come."""
        if self._group is not None:
            ranks = [dist.get_global_rank(self._group, rank) for rank in ranks]
        waiting = f"rank {dist.get_rank()} is waiting for ranks {ranks}"
        if self.token:
            return f"{waiting} to {self._task}, after {seconds:.0f} s. They are slow, or were lost."
        if self._task == LOAD:
            return (
                f"{waiting} in from_pretrained. To load a model on some ranks only, do it inside "
                "`with quantshard.disabled():`."
            )
        return (
            f"It takes every rank to {self._task}, but ranks {ranks} did not come within {seconds:.0f} s "
            "(QUANTSHARD_WAIT_SECONDS sets the limit). Unless they are just late, take this call out of "
            "`if rank == 0:`, or keep the model whole by loading it inside `with quantshard.disabled():`."
        )

    def _lost_peer(self, error: Exception) -> str:
        return (
            f"a peer was lost while the ranks tried to {self._task}: another rank or its host has ended, perhaps "
            f"killed for lack of memory. Look at the log of the rank that ended first. ({error})"
        )


def _is_lost_peer(error: Exception) -> bool:
    """Whether a connection broke. gloo and NCCL have no exception type for that."""
    broke = re.search("(?s)(gloo|NCCL).*(by peer|remote process exited|Broken pipe)", str(error))
    return bool(broke) or isinstance(error, dist.DistNetworkError)


def _decide(conclude: Conclude, entries: list[Any]) -> dict[str, Any]:
    """Rank 0's verdict on the entries, each (purpose, payload): an error, or the result of `conclude`."""
    if failures := [payload for purpose, payload in entries if purpose == _FAILED]:
        alike = len(failures) == len(entries) and len({kind for _, kind in failures}) == 1
        return {"error": failures[0][0], "alike": alike}
    for rank, (purpose, _) in enumerate(entries):
        if purpose != entries[0][0]:
            wishes = f"rank 0 wants to {entries[0][0]} while rank {rank} wants to {purpose}"
            return {"error": f"{wishes}. Each takes all ranks: take it out of `if rank == 0:`."}
    try:
        return {"result": conclude([payload for _, payload in entries])}
    except RankError as error:
        return {"error": str(error)}


def _usual_and_odd(digests: list[str]) -> list[int]:
    """A rank with the most common digest, and one with another. Empty if all are equal."""
    usual = digests.index(Counter(digests).most_common(1)[0][0])
    return next(([usual, rank] for rank, other in enumerate(digests) if other != digests[usual]), [])


def _raise_difference(what: str, usual: int, odd: int, views: list[Any]) -> None:
    ours, theirs = views[usual], views[odd]
    key = min(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
    raise RankError(
        f"rank {odd} and rank {usual} have different {what}: {key} is {theirs.get(key, 'absent')} on rank {odd} "
        f"and {ours.get(key, 'absent')} on rank {usual}"
    )


current_rendezvous: ContextVar[Rendezvous | None] = ContextVar("quantshard_rendezvous", default=None)


def barrier(
    purpose: str, payload: object = None, conclude: Conclude = any, load_group: dist.ProcessGroup | None = None
) -> Any:
    """Wait until every rank, or all of `load_group`, has come for the same `purpose`. See `Rendezvous.exchange`.

    Call it before a collective inside a function that a script might call on one rank alone.
    """
    return (current_rendezvous.get() or Rendezvous(purpose, load_group)).exchange(purpose, payload, conclude)


def require_same_order(names: list[list[str]]) -> None:
    """A `conclude` function that raises unless every rank is about to gather the same tensors in the same order."""
    for rank, other in enumerate(names):
        for ours, theirs in zip_longest(names[0], other, fillvalue="nothing"):
            if ours != theirs:
                raise RankError(
                    f"rank 0 needs {ours} while rank {rank} needs {theirs}. All ranks must use a sharded model's "
                    "parameters in the same order: loop over `sorted(names)`, not over a set."
                )
