"""The result appears in its folder when it is whole, and its config.json last: without that, nothing opens it."""

import fnmatch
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
_PENDING_CONFIG = "pending-config"
_LEFT_BY_THE_SYSTEM = ("lost+found", ".DS_Store", "._*", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints", ".gitkeep")
"""A folder with only these in it counts as empty."""


def check(out: Path, inputs: Iterable[Path]) -> None:
    for folder in inputs:
        if out.resolve().is_relative_to(folder.resolve()):
            raise CommandError(f"{out} is inside {folder}, which a merge never writes into. Name another folder.")
    if out.exists() and not out.is_dir():
        raise CommandError(f"{out} is a file. Name a new or empty folder.")
    if out.exists() and (found := [each.name for each in out.iterdir() if not (_is_ours(each) or _is_litter(each))]):
        raise CommandError(f"{out} has files in it, such as {min(found)}. Name a new or empty folder.")


def mode_for(sources: Iterable[Path]) -> int:
    """The permissions for a file or folder that is made from these: nobody gains access, and its owner keeps it."""
    mode = 0o777
    for status in map(os.stat, sources):
        mode &= status.st_mode | 0o700
        if hasattr(os, "getegid") and status.st_gid != os.getegid():  # To the source, our group are others.
            mode &= 0o707 | (status.st_mode & 0o007) << 3
    return mode


def _is_litter(path: Path) -> bool:
    return any(fnmatch.fnmatchcase(path.name, pattern) for pattern in _LEFT_BY_THE_SYSTEM)


def _is_ours(path: Path) -> bool:
    return path.name == _UNFINISHED and not path.is_symlink() and ((path / _LOCK).exists() or _is_empty(path))


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


@contextmanager
def filling(out: Path, size: int, mode: int) -> Iterator[Path]:
    """Yields the folder to write into. It is inside `out`, which may be a mount point. A killed merge's is reused.

    `mode` has the permissions of `out`, if that is new. The block must call `write_config`.
    """
    unfinished, is_new = out / _UNFINISHED, not out.exists()
    out.mkdir(mode, parents=True, exist_ok=True)
    unfinished.mkdir(exist_ok=True)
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
            yield files
            check(out, ())
            written = [each for each in files.iterdir() if each.name != _PENDING_CONFIG]
            for path in sorted(written, key=lambda each: each.name.endswith(".index.json")):
                path.rename(out / path.name)
            _sync(out)
            (files / _PENDING_CONFIG).rename(out / "config.json")
            _sync(out)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
        if is_new and _is_empty(out):
            out.rmdir()


def write_config(folder: Path, data: bytes, mode: int) -> None:
    write_file(folder / _PENDING_CONFIG, data, mode)


def write_file(path: Path, data: bytes, mode: int) -> None:
    """The umask narrows `mode`, as it does for any new file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode & 0o666)) as file:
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
