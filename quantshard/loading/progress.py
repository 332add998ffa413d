"""A sharded load's progress bar, in bytes of the checkpoint. Tensors differ too much in size to count them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from quantshard.checkpoint import StoredTensor


class Progress:
    def __init__(self) -> None:
        self._is_shown = False
        self._bar: Any = None
        self._sizes: dict[str, int] = {}

    @contextmanager
    def in_place_of_stock(self, shown: bool) -> Iterator[None]:
        """Inside the block transformers' own bars are off. Ours is `shown` only if those were on."""
        from transformers.utils import logging

        was_enabled = logging.is_progress_bar_enabled()
        # The public switch would also reset the user's choice for huggingface_hub's bars.
        self._is_shown, logging._tqdm_active = shown and was_enabled, False
        try:
            yield
        finally:
            logging._tqdm_active = was_enabled
            if self._bar is not None:
                self._bar.close()

    def start(self, files: Iterable[str]) -> None:
        from tqdm.auto import tqdm

        if self._is_shown and self._bar is None:
            total = sum(map(os.path.getsize, filter(os.path.isfile, files)))
            self._bar = tqdm(desc="Loading shares", total=total, unit="iB", unit_scale=True, unit_divisor=1024)

    def expect(self, tensors: Mapping[str, Any], stored: Mapping[str, StoredTensor]) -> None:
        """Note the size of each tensor that is about to be loaded."""
        if self._bar is not None:
            self._sizes = {key: getattr(stored.get(key, value), "nbytes", 0) for key, value in tensors.items()}

    def count(self, keys: Iterable[str | None]) -> None:
        """Advance by the tensors with these keys."""
        if self._bar is not None:
            self._bar.update(sum(self._sizes.pop(key, 0) for key in keys if key))

    def finish(self) -> None:
        """Fill and close the bar. Headers and unused tensors are never counted."""
        if self._bar is not None:
            self._bar.update(max(0, self._bar.total - self._bar.n))
            self._bar.close()
