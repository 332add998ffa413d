"""Replaces an earlier save only once the new one is complete.

Each rank writes into a hidden folder of its own inside the target. It then moves the files that it replaces out of
the way, and its own into their place. Files that the save does not write stay where they are.

    target/.unfinished-save-RANK/new/   what the rank has written
    target/.unfinished-save-RANK/old/   what that replaces, while the files are moved
    target/.unfinished-save-RANK/added  the names of the files that replace nothing
"""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import torch

from quantshard.checkpoint import bytes_of, index_files
from quantshard.distributed import Rendezvous, barrier
from quantshard.patching import fallback
from quantshard.saving.full_state_dict import SAVE, together

Folder = str | os.PathLike[str]

_STAGING_PREFIX = ".unfinished-save-"
_WEIGHT_FILE = re.compile(r"(?:pytorch_)?(.+?)(?:-\d{5}-of-\d{5})?\.(safetensors|bin)(?:\.index\.json)?")


@contextmanager
def staged(folder: Folder, on_all_ranks: bool = False, earlier: Folder | None = None) -> Iterator[str]:
    """Yield a staging folder to write into, and move its files into `folder` when the block ends.

    If the folder `earlier` (by default `folder`) has no files to protect, this yields `folder` itself.
    With `on_all_ranks`, every rank must enter the block, and no file is replaced before all have written theirs.
    """
    is_nested = _STAGING_PREFIX in str(folder)  # A save inside a save that is already staged.
    is_needed = not is_nested and os.path.isdir(earlier or folder) and bool(os.listdir(earlier or folder))
    if on_all_ranks and not is_nested:
        is_needed = Rendezvous(SAVE).exchange("look for an earlier save", is_needed)
    if not is_needed:
        yield os.fspath(folder)
        return

    target = Path(folder)
    staging = target / f"{_STAGING_PREFIX}{fallback.rank_and_world_size()[0]}"
    try:
        with together() if on_all_ranks else nullcontext():
            _discard(staging, target)  # A killed process may have left one.
            (staging / "new").mkdir(parents=True)
            with suppress(FileNotFoundError):  # peft adds to the model card that it finds.
                shutil.copyfile(target / "README.md", staging / "new/README.md")
            yield str(staging / "new")
            _commit(staging, target, lambda: on_all_ranks and barrier(SAVE))
    finally:
        _discard(staging, target)


def _commit(staging: Path, target: Path, wait_for_all: Callable[[], object]) -> None:
    """Move the new files into place. Configs leave first and arrive last, so that a mix of two saves never loads."""
    written = sorted(_files_in(staging / "new"), key=lambda file: file.name.endswith("config.json"))
    for file in written:
        with open(staging / "new" / file, "rb") as opened:
            os.fsync(opened.fileno())
        with suppress(OSError):  # There is no earlier file, or the file system has no modes.
            shutil.copymode(target / file, staging / "new" / file)
    added = [file for file in written if not os.path.lexists(target / file)]
    replaced = [
        *(file for file in reversed(written) if file not in added),
        *_outdated_weights(target, staging / "new"),
    ]
    (staging / "added").write_text("".join(f"{file}\n" for file in added))
    wait_for_all()
    for file in replaced:
        with suppress(FileNotFoundError):  # Another rank that writes this file has moved it.
            _move(target / file, staging / "old" / file)
    wait_for_all()
    for file in written:
        _move(staging / "new" / file, target / file)
    wait_for_all()
    (staging / "new").rename(staging / "done")


def _discard(staging: Path, target: Path) -> None:
    """Delete the staging folder, after undoing the moves of a commit that did not finish."""
    if (staging / "new").exists() and (staging / "added").exists():
        for name in (staging / "added").read_text().split("\n")[:-1]:
            (target / name).unlink(missing_ok=True)
        for file in _files_in(staging / "old"):
            _move(staging / "old" / file, target / file)
    shutil.rmtree(staging, ignore_errors=True)


def _files_in(folder: Path) -> list[Path]:
    """All files below `folder`, relative to it."""
    return [Path(parent, name).relative_to(folder) for parent, _, names in os.walk(folder) for name in names]


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)


def _outdated_weights(target: Path, new: Path) -> list[Path]:
    """The earlier save's weight files in `target` that a loader would prefer to those in `new`, or mix with them.

    Loaders take a single file before an index, and safetensors before a .bin.
    """
    earlier, written, outdated = _weights_in(target), _weights_in(new), []
    for (name, suffix), files in written.items():
        outdated += [file for file in earlier.get((name, suffix), ()) if file not in files]
        preferred = [] if (name, "safetensors") in written else earlier.get((name, "safetensors"), [])
        if preferred and not _have_same_values([target / file for file in preferred], [new / file for file in files]):
            outdated += preferred
    return outdated


def _weights_in(folder: Path) -> dict[tuple[str, str], list[Path]]:
    """The names of a folder's weight files and indexes, by (stem, suffix), such as ("model", "safetensors")."""
    found = defaultdict(list)
    for match in filter(None, map(_WEIGHT_FILE.fullmatch, os.listdir(folder))):
        found[match[1], match[2]].append(Path(match[0]))
    return found


def _have_same_values(safetensors: list[Path], bins: list[Path]) -> bool:
    """Whether both have the same tensors, as when a script saves one model in both kinds of file."""
    state_dicts = (torch.load(file, "cpu", weights_only=True, mmap=True) for file in bins if file.suffix == ".bin")
    pickled = {key: tensor for state_dict in state_dicts for key, tensor in state_dict.items()}
    try:
        stored = index_files(map(str, safetensors))
    except OSError:  # It is damaged.
        return False
    return all(key in pickled and bytes_of(each) == bytes_of(pickled[key]) for key, each in stored.items())
