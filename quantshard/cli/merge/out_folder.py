"""Creates the output folder. Files appear in it only once all are complete, with config.json last, so that an
interrupted merge never leaves a model that loads.
"""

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
CONFIG = "pending-config"
"""The name under which to write config.json. `staged` renames it at the very end."""
_IGNORED_FILES = ("lost+found", ".DS_Store", "._*", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints", ".gitkeep")
"""A folder with only these in it counts as empty."""


def check(out: Path, inputs: Iterable[Path]) -> None:
    """Refuse `out` unless it is a new or empty folder outside the `inputs`."""
    for folder in inputs:
        if out.resolve().is_relative_to(folder.resolve()):
            raise CommandError(f"{out} is inside {folder}, which a merge never writes into. Name another folder.")
    if out.exists() and not out.is_dir():
        raise CommandError(f"{out} is a file. Name a new or empty folder.")
    if out.exists() and (found := [each.name for each in out.iterdir() if not _is_ignored(each)]):
        raise CommandError(f"{out} has files in it, such as {min(found)}. Name a new or empty folder.")


def mode_for(sources: Iterable[Path]) -> int:
    """The permissions for a file or folder made from `sources`: only for its owner are they wider than theirs."""
    mode = 0o777
    for status in map(os.stat, sources):
        mode &= status.st_mode | 0o700
        if hasattr(os, "getegid") and status.st_gid != os.getegid():  # To the source, our group counts as "others".
            mode &= 0o707 | (status.st_mode & 0o007) << 3
    return mode


def _is_ignored(path: Path) -> bool:
    """Whether this entry of the output folder was left by the system, or is a merge's staging folder."""
    if path.name == _UNFINISHED:
        return not path.is_symlink() and ((path / _LOCK).exists() or _is_empty(path))
    return any(fnmatch.fnmatchcase(path.name, pattern) for pattern in _IGNORED_FILES)


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


@contextmanager
def staged(out: Path, size: int, mode: int) -> Iterator[Path]:
    """Yield a staging folder for `size` bytes, and move its files into `out` when the block ends.

    It lies inside `out`, since that may be a mount point, and one that a killed merge left is reused. A new `out` gets
    the permissions `mode`. The block must write the file `CONFIG`.
    """
    unfinished, is_new = out / _UNFINISHED, not out.exists()
    out.mkdir(mode, parents=True, exist_ok=True)
    unfinished.mkdir(exist_ok=True)
    try:
        lock = filelock.FileLock(unfinished / _LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise CommandError(f"another merge is writing into {out}") from None
    try:
        with lock:
            shutil.rmtree(files := unfinished / "files", ignore_errors=True)
            if (free := shutil.disk_usage(out).free) < size:
                sizes = f"needs {log.format_bytes(size)}, but {out} has {log.format_bytes(free)} free"
                raise CommandError(f"the merged model {sizes}")
            files.mkdir()
            yield files
            check(out, ())
            written = [each for each in files.iterdir() if each.name != CONFIG]
            for path in sorted(written, key=lambda each: each.name.endswith(".index.json")):
                path.rename(out / path.name)
            _sync(out)
            (files / CONFIG).rename(out / "config.json")
            _sync(out)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
        if is_new and _is_empty(out):
            out.rmdir()


def write_file(path: Path, data: bytes, mode: int) -> None:
    """Write a file and flush it to disk. The umask narrows `mode`, as it does for any new file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode & 0o666)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    """Flush a folder's entries to disk."""
    with suppress(OSError):  # Some file systems cannot do that for a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
