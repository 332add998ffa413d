"""The disk would be idle for the seconds in which torch and transformers are imported. This module needs neither."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from quantshard.cli.inputs.model_folder import ModelFolder
from quantshard.errors import CommandError


@contextmanager
def reading_ahead(name: str) -> Iterator[None]:
    """During the block, the first of a folder's shards come into the page cache."""
    has_ended = threading.Event()

    def read() -> None:
        buffer, folder = bytearray(2**25), ModelFolder(name, Path(name))
        with suppress(OSError, CommandError):  # The merge reports those.
            for shard in folder.find(["*.safetensors"]):
                with folder.file(shard).open("rb", buffering=0) as file:
                    while not has_ended.is_set() and file.readinto(buffer):
                        pass

    threading.Thread(target=read, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
