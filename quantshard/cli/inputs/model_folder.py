"""Opens the folder of a model or an adapter, locally or from the hub, and reads its small files.

A path that leads out of the folder is refused, and so is a file that is too large.
"""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from quantshard.cli import limits
from quantshard.errors import CommandError, one_line


def is_folder(name: str) -> bool:
    """True for a local folder, and false for a hub name. Refuses any other path."""
    if os.path.isfile(name):
        raise CommandError(f"{name} is a file. Name its folder.")
    if not os.path.exists(name) and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise CommandError(f"no such folder: {name}")
    return os.path.isdir(name)


def is_commit(revision: str | None) -> bool:
    """Whether a revision is a full commit hash, and not a branch or a tag."""
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


def _stays_inside(name: str) -> bool:
    """Whether `name` is a relative path that cannot leave its folder."""
    return not (PurePath(name).anchor or ".." in PurePath(name).parts or "\0" in name)


@dataclass(frozen=True)
class ModelFolder:
    """A local folder, or a snapshot in the hub's cache whose files are downloaded on demand."""

    name: str
    """The path or hub name that the user gave."""
    path: Path
    is_on_hub: bool = False

    @classmethod
    def open(cls, name: str, revision: str | None, patterns: Sequence[str]) -> "ModelFolder":
        """Open a folder or a hub name. For the latter, this downloads the files that match `patterns`."""
        if not is_folder(name):
            return cls(name, _download(name, revision, patterns), is_on_hub=True)
        if revision is not None:
            raise CommandError(f"--revision needs a hub name, but {name} is a folder")
        return cls(name, Path(name))

    @property
    def snapshot(self) -> Path | None:
        """The `models--NAME/snapshots/COMMIT` of a hub cache that this folder is, or lies in."""
        folders = (real := self.path.resolve(), *real.parents)
        return next((each for each in folders if each.match("models--*/snapshots/*")), None)

    def fetch(self, names: Sequence[str]) -> None:
        """Download more files of the same commit, by name or pattern. For a local folder, only check the names."""
        for name in names:
            self.file(name)
        if self.is_on_hub and not all((self.path / name).is_file() for name in names):
            _download(self.name, self.path.name, names)  # A snapshot's folder is named for its commit.

    def file(self, name: str) -> Path:
        """The path of a file, which need not exist. Refuses a name or a link that leads out of the folder.

        Every file name that was read from another file must be checked here.
        """
        if not _stays_inside(name):
            raise CommandError(f"{self.name} names {name!r}, which is outside its folder. Put that file inside it.")
        roots = [self.path.resolve()]
        if snapshot := self.snapshot:  # Its files link to the repository's blobs, and those to the whole cache's.
            roots += [snapshot.parents[1] / "blobs", snapshot.parents[2] / "blobs"]
        path = self.path / name
        if not any(Path(os.path.realpath(path)).is_relative_to(root) for root in roots):
            copy = f"cp -rL {shlex.quote(os.path.abspath(self.path))} COPY"
            raise CommandError(f"{path} links to a file outside its folder. If that is meant, use a copy: {copy}")
        return path

    def has(self, name: str) -> bool:
        return self.file(name).is_file()

    def find(self, patterns: Iterable[str]) -> list[str]:
        """The names of the files that match. Hidden ones, such as macOS's `._tokenizer.model`, never do."""
        paths = (path for pattern in patterns for path in self.path.glob(pattern) if not path.name.startswith("."))
        return sorted(filter(self.has, {path.relative_to(self.path).as_posix() for path in paths}))

    def fields(self, name: str) -> dict[str, Any]:
        """The fields of a JSON file. Empty if there is no such file."""
        return read_json(self.file(name)) if self.has(name) else {}


def _download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Download the matching files of a hub repository, and return its snapshot folder."""
    from huggingface_hub import constants, snapshot_download

    if revision is not None and not _stays_inside(revision):  # The cache uses it as a file's name.
        raise CommandError(f"{revision!r} is not a branch, tag or commit")
    try:
        is_offline = constants.HF_HUB_OFFLINE  # For a commit, some releases would ask the hub all the same.
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=list(patterns), local_files_only=is_offline)
        )
    except Exception as error:
        at = f" at {revision}" if revision else ""
        raise CommandError(
            f"{name} is no folder, and cannot be fetched from the hub{at}: {one_line(error)}"
        ) from error


def read_bytes(path: Path) -> bytes:
    """A file's content. Refuses one that is unreadable or too large."""
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > limits.FILE_BYTES:
        raise CommandError(f"{path} is larger than the limit of {limits.FILE_BYTES >> 20} MiB")
    return data


def read_json(path: Path) -> dict[str, Any]:
    """The fields of a file that must hold a JSON object."""
    try:
        fields = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is not JSON: {error}") from error
    if not isinstance(fields, dict):
        raise CommandError(f"{path} is not a JSON object")
    return fields


def objects_in(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A JSON object, and every object that is nested in it."""
    stack: list[Any] = [fields]
    while stack:
        if isinstance(value := stack.pop(), dict):
            yield value
            stack += value.values()
        elif isinstance(value, list):
            stack += value
