"""A sharded load's progress bar, in bytes of the checkpoint. Tensors differ too much in size to count them."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from quantshard.checkpoint import StoredTensor
from quantshard.patching import patcher


class Progress:
    """The bar. It is invisible until `start`, and stays so on all ranks but one."""

    def __init__(self) -> None:
        from tqdm.auto import tqdm

        self._new_bar = functools.partial(tqdm, desc="Loading shares", unit="iB", unit_scale=True, unit_divisor=1024)
        self._bar, self._is_shown = self._new_bar(total=0, disable=True), False
        self._sizes: dict[str | None, int] = {}

    @contextmanager
    def in_place_of_stock(self, shown: bool) -> Iterator[None]:
        """Inside the block transformers' own bars are off. Ours is `shown` only if those were on."""
        from transformers.utils import logging

        self._is_shown = shown and logging.is_progress_bar_enabled()
        try:
            # The public switch would also reset the user's choice for huggingface_hub's bars.
            with patcher.overriding(logging, _tqdm_active=False):
                yield
        finally:
            self._bar.close()

    def start(self, files: Iterable[str]) -> None:
        if self._is_shown and self._bar.disable:
            self._bar = self._new_bar(total=sum(map(os.path.getsize, filter(os.path.isfile, files))))

    def expect(self, tensors: Mapping[str, Any], stored: Mapping[str, StoredTensor]) -> None:
        """Note the size of each tensor that is about to be loaded."""
        self._sizes = {key: getattr(stored.get(key, value), "nbytes", 0) for key, value in tensors.items()}

    def count(self, keys: Iterable[str | None]) -> None:
        """Advance by the tensors with these keys."""
        self._bar.update(sum(self._sizes.pop(key, 0) for key in keys))

    def finish(self) -> None:
        """Fill and close the bar. Headers and unused tensors are never counted."""
        self._bar.update(max(0, self._bar.total - self._bar.n))
        self._bar.close()
