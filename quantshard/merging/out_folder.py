"""The result appears in its folder when it is whole, and its config.json last: without that, nothing opens it."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from quantshard import log
from quantshard.errors import CommandError

_UNFINISHED = "unfinished-merge"
_LOCK = "lock"


def check(out: Path, inputs: Iterable[Path]) -> None:
    for folder in inputs:
        if out.resolve().is_relative_to(folder.resolve()):
            raise CommandError(f"{out} is inside {folder}, which a merge never writes into. Name another folder.")
    if out.exists() and not out.is_dir():
        raise CommandError(f"{out} is a file. Name a new or empty folder.")
    if out.exists() and any(not _is_ours(each) for each in out.iterdir()):
        raise CommandError(f"{out} has files in it. Name a new or empty folder.")


def _is_ours(path: Path) -> bool:
    return path.name == _UNFINISHED and not path.is_symlink() and ((path / _LOCK).exists() or _is_empty(path))


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


@contextmanager
def filling(out: Path, size: int, config: bytes) -> Iterator[Path]:
    """Yields the folder to write into. It is inside `out`, which may be a mount point. A killed merge's is reused."""
    unfinished, is_new = out / _UNFINISHED, not out.exists()
    unfinished.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(unfinished / _LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise CommandError(f"another merge is writing into {out}") from None
    try:
        with held:
            shutil.rmtree(files := unfinished / "files", ignore_errors=True)
            if (free := shutil.disk_usage(out).free) < size:
                sizes = f"needs {log.format_bytes(size)}, but {out} has {log.format_bytes(free)} free"
                raise CommandError(f"the merged model {sizes}")
            files.mkdir()
            write_file(unfinished / "pending-config", config)
            yield files
            check(out, ())
            for path in sorted(files.iterdir(), key=lambda each: each.name.endswith(".index.json")):
                path.rename(out / path.name)
            _sync(out)
            (unfinished / "pending-config").rename(out / "config.json")
            _sync(out)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
        if is_new and _is_empty(out):
            out.rmdir()


def write_file(path: Path, data: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    with suppress(OSError):  # Some file systems cannot do that for a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
