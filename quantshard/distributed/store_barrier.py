"""One meeting of all ranks in a key-value store: each posts an entry, and all read what rank 0 makes of them.

Rank 0 opens the meeting on the board, a single key, under a random token. A rank accepts only the outcome of a meeting
that it saw open. A dead rank 0 concludes nothing, so what torchrun's store keeps across a restart is harmless.
"""

import json
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.distributed import Store

_BOARD = "board"
_READING_SECONDS = 20.0
_REMINDER_SECONDS = 45.0
# All ranks together ask the store at most this often: at first, and once they have waited a while.
_FIRST_POLLS_PER_SECOND = 20_000
_LATER_POLLS_PER_SECOND = 5_000


class AbsentError(Exception):
    """Its arguments are the absent ranks, and the entry of the rank that ended the meeting."""


@dataclass
class StoreBarrier:
    store: Store
    rank: int
    world: int
    seconds: float
    remind: Callable[[list[int], float], None]
    """Called now and then, with the absent ranks and the seconds waited."""
    interrupt: Callable[[], None]
    """Called while waiting; it raises to abandon the meeting."""
    token: str = ""

    def hold(self, entry: object, decide: Callable[[list[Any]], object]) -> Any:
        """What `decide` returns on rank 0, given all entries. The first rank to lose patience ends it for all."""
        board = self._chair(entry, decide) if self.rank == 0 else self._attend(entry)
        if "absent" in board:
            raise AbsentError(board["absent"], board.get("entry", entry))
        return board["outcome"]

    def _chair(self, entry: object, decide: Callable[[list[Any]], object]) -> dict[str, Any]:
        self._post(uuid.uuid4().hex, entry)
        self.store.set(_BOARD, self._opened)
        self._wait(lambda: not self._absent() or self._read(_BOARD) != self._opened)
        if absent := self._absent():
            board = self._close(absent=absent, entry=entry)
        else:
            entries = dict(map(json.loads, self._read(f"{self.token}/entries").splitlines()))
            board = self._close(outcome=decide([entries[rank] for rank in range(self.world)]))
        # The next meeting overwrites the board, and the store may end with this process.
        readers = self.world - len(absent) - 1
        if not self._wait(lambda: self.store.add(f"{self.token}/read", 0) >= readers, _READING_SECONDS):
            self.store.set(f"{self.token}/{_BOARD}", json.dumps(board))
        for key in ("entries", "came", "read"):
            self.store.delete_key(f"{self.token}/{key}")
        return board

    def _attend(self, entry: object) -> dict[str, Any]:
        board: dict[str, Any] = {}

        def concluded() -> bool:
            nonlocal board
            board = json.loads(self._read(_BOARD) or "{}")
            if self.token and board["token"] != self.token and self.store.check([f"{self.token}/{_BOARD}"]):
                board = json.loads(self._read(f"{self.token}/{_BOARD}"))  # This rank stalled, and rank 0 went on.
            is_open = board.keys() == {"token"}
            if is_open and board["token"] != self.token:
                self._post(board["token"], entry)
            return not is_open and board.get("token") == self.token

        if not self._wait(concluded):
            board = self._close(absent=self._absent() or [0], entry=entry) if self.token else {}
            if board.get("token") != self.token:
                return {"absent": [0]}
        self.store.add(f"{self.token}/read", 1)
        return board

    @property
    def _opened(self) -> str:
        return json.dumps({"token": self.token})

    def _post(self, token: str, entry: object) -> None:
        self.token = token
        self.store.append(f"{token}/entries", json.dumps([self.rank, entry]) + "\n")
        self.store.append(f"{token}/came", f"{self.rank} ")

    def _close(self, **result: object) -> dict[str, Any]:
        return json.loads(self.store.compare_set(_BOARD, self._opened, json.dumps({"token": self.token, **result})))

    def _read(self, key: str) -> str:
        return self.store.compare_set(key, "", "").decode()  # `get` would block on a missing key.

    def _absent(self) -> list[int]:
        if not self.token:
            return [0]
        return sorted(set(range(self.world)) - set(map(int, self._read(f"{self.token}/came").split())))

    def _wait(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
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
