"""Replaces an earlier save only once the new one is complete.

Each rank writes into a hidden folder of its own inside the target. It then moves the files that it replaces out of
the way, and its own into their place. Files that the save does not write stay where they are.

    target/.unfinished-save-RANK/new/   what the rank has written
    target/.unfinished-save-RANK/old/   what that replaces, while the files are moved
    target/.unfinished-save-RANK/added  the names of the files that replace nothing
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from quantshard.distributed import Rendezvous, barrier
from quantshard.patching import fallback
from quantshard.saving import gathering
from quantshard.saving.outdated import outdated_weights

Folder = str | os.PathLike[str]

_WORK = ".unfinished-save-"


def has_files(folder: Folder) -> bool:
    return os.path.isdir(folder) and bool(os.listdir(folder))


@contextmanager
def staged(folder: Folder, on_all_ranks: bool = False, earlier: Folder | None = None) -> Iterator[str]:
    """Yields the folder to write into: `folder` itself unless there are files in `earlier`, which defaults to it.

    With `on_all_ranks`, every rank must enter the block, and no file is replaced before all have written theirs.
    """
    is_needed = has_files(earlier or folder) and _WORK not in str(folder)
    if on_all_ranks and _WORK not in str(folder):
        is_needed = Rendezvous(gathering.SAVE).exchange("look for an earlier save", is_needed)
    if not is_needed:
        yield os.fspath(folder)
        return

    target = Path(folder)
    work = target / f"{_WORK}{fallback.rank_and_world_size()[0]}"
    try:
        with gathering.together() if on_all_ranks else nullcontext():
            _discard(work, target)  # That of a process that was killed.
            (work / "new").mkdir(parents=True)
            with suppress(FileNotFoundError):  # peft adds to the model card that it finds.
                shutil.copyfile(target / "README.md", work / "new/README.md")
            yield str(work / "new")
            _commit(work, target, lambda: on_all_ranks and barrier(gathering.SAVE))
    finally:
        _discard(work, target)


def _commit(work: Path, target: Path, wait_for_all: Callable[[], object]) -> None:
    """The configs leave first and come last, so that the folder does not open while it is a mixture."""
    written = sorted(_files_in(work / "new"), key=lambda file: file.name.endswith("config.json"))
    for file in written:
        with open(work / "new" / file, "rb") as opened:
            os.fsync(opened.fileno())
        with suppress(OSError):  # There is no earlier file, or the file system has no modes.
            shutil.copymode(target / file, work / "new" / file)
    added = [file for file in written if not os.path.lexists(target / file)]
    replaced = [*(file for file in reversed(written) if file not in added), *outdated_weights(target, work / "new")]
    (work / "added").write_text("".join(f"{file}\n" for file in added))
    wait_for_all()
    for file in replaced:
        with suppress(FileNotFoundError):  # Another rank that writes this file has moved it.
            _move(target / file, work / "old" / file)
    wait_for_all()
    for file in written:
        _move(work / "new" / file, target / file)
    wait_for_all()
    (work / "new").rename(work / "done")


def _discard(work: Path, target: Path) -> None:
    """Delete the hidden folder, after undoing the moves of a commit that did not finish."""
    if (work / "new").exists() and (work / "added").exists():
        for name in (work / "added").read_text().split("\n")[:-1]:
            (target / name).unlink(missing_ok=True)
        for file in _files_in(work / "old"):
            _move(work / "old" / file, target / file)
    shutil.rmtree(work, ignore_errors=True)


def _files_in(folder: Path) -> list[Path]:
    return [Path(parent, name).relative_to(folder) for parent, _, names in os.walk(folder) for name in names]


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)
