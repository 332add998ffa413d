"""A barrier in a key-value store: each rank posts an entry, and all read the result that rank 0 computes from them.

Rank 0 opens the barrier by writing a random token to one key, and closes it by adding the result there. A rank accepts
only the result of a barrier that it saw open, so keys that torchrun's store keeps across a restart are harmless.
"""

import json
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.distributed import Store

_STATE = "state"
_READING_SECONDS = 20.0
_REMINDER_SECONDS = 45.0
# All ranks together ask the store at most this often: at first, and once they have waited a while.
_FIRST_POLLS_PER_SECOND = 20_000
_LATER_POLLS_PER_SECOND = 5_000


class AbsentError(Exception):
    """The barrier timed out. Its arguments are the absent ranks, and the entry of the rank that gave up."""


@dataclass
class StoreBarrier:
    """One barrier among `world` ranks, with a timeout of `seconds`."""

    store: Store
    rank: int
    world: int
    seconds: float
    remind: Callable[[list[int], float], None]
    """Called now and then, with the absent ranks and the seconds waited."""
    interrupt: Callable[[], None]
    """Called while waiting; it raises to leave the barrier."""
    token: str = ""

    def wait(self, entry: object, decide: Callable[[list[Any]], object]) -> Any:
        """Post `entry`, and return `decide(entries)` as rank 0 computes it. One rank's timeout ends it for all."""
        state = self._coordinate(entry, decide) if self.rank == 0 else self._participate(entry)
        if "absent" in state:
            raise AbsentError(state["absent"], state.get("entry", entry))
        return state["outcome"]

    def _coordinate(self, entry: object, decide: Callable[[list[Any]], object]) -> dict[str, Any]:
        """Rank 0's side."""
        self._post(uuid.uuid4().hex, entry)
        self.store.set(_STATE, self._opened)
        self._poll(lambda: not self._absent() or self._read(_STATE) != self._opened)
        if absent := self._absent():
            state = self._close(absent=absent, entry=entry)
        else:
            entries = dict(map(json.loads, self._read(f"{self.token}/entries").splitlines()))
            state = self._close(outcome=decide([entries[rank] for rank in range(self.world)]))
        # The next barrier overwrites the state, and the store may end with this process.
        readers = self.world - len(absent) - 1
        if not self._poll(lambda: self.store.add(f"{self.token}/read", 0) >= readers, _READING_SECONDS):
            self.store.set(f"{self.token}/{_STATE}", json.dumps(state))
        for key in ("entries", "came", "read"):
            self.store.delete_key(f"{self.token}/{key}")
        return state

    def _participate(self, entry: object) -> dict[str, Any]:
        """Every other rank's side."""
        state: dict[str, Any] = {}

        def concluded() -> bool:
            nonlocal state
            state = json.loads(self._read(_STATE) or "{}")
            if self.token and state["token"] != self.token and self.store.check([f"{self.token}/{_STATE}"]):
                state = json.loads(self._read(f"{self.token}/{_STATE}"))  # This rank stalled, and rank 0 went on.
            is_open = state.keys() == {"token"}
            if is_open and state["token"] != self.token:
                self._post(state["token"], entry)
            return not is_open and state.get("token") == self.token

        if not self._poll(concluded):
            state = self._close(absent=self._absent() or [0], entry=entry) if self.token else {}
            if state.get("token") != self.token:
                return {"absent": [0]}
        self.store.add(f"{self.token}/read", 1)
        return state

    @property
    def _opened(self) -> str:
        return json.dumps({"token": self.token})

    def _post(self, token: str, entry: object) -> None:
        self.token = token
        self.store.append(f"{token}/entries", json.dumps([self.rank, entry]) + "\n")
        self.store.append(f"{token}/came", f"{self.rank} ")

    def _close(self, **result: object) -> dict[str, Any]:
        """Write the result, unless another rank has closed the barrier first. Returns the one that counts."""
        return json.loads(self.store.compare_set(_STATE, self._opened, json.dumps({"token": self.token, **result})))

    def _read(self, key: str) -> str:
        return self.store.compare_set(key, "", "").decode()  # `get` would block on a missing key.

    def _absent(self) -> list[int]:
        if not self.token:
            return [0]
        return sorted(set(range(self.world)) - set(map(int, self._read(f"{self.token}/came").split())))

    def _poll(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        """Poll until `condition` holds, more slowly over time and in a larger world. False on a timeout."""
        start = reminded = time.monotonic()
        pause = max(0.0002, self.world / _FIRST_POLLS_PER_SECOND)
        while not condition():
            self.interrupt()
            now = time.monotonic()
            if now - start > (seconds or self.seconds):
                return False
            if not seconds and now - reminded > min(_REMINDER_SECONDS, self.seconds / 2):
                reminded = now
                self.remind(self._absent(), now - start)
            time.sleep(pause)
            pause = min(pause * 1.2, max(0.02, self.world / _LATER_POLLS_PER_SECOND))
        return True
