"""Finds the weight files of an earlier save that a loader would take in place of a new save's."""

import os
import re
from collections import defaultdict
from pathlib import Path

import torch

from quantshard.checkpoint import bytes_of, index_files

_WEIGHTS = re.compile(r"(?:pytorch_)?(.+?)(?:-\d{5}-of-\d{5})?\.(safetensors|bin)(?:\.index\.json)?")


def outdated_weights(target: Path, new: Path) -> list[Path]:
    """The names of those in `target`. One file is loaded before shards, and safetensors before a .bin."""
    earlier, written, outdated = _weights_in(target), _weights_in(new), []
    for (name, suffix), files in written.items():
        outdated += [file for file in earlier.get((name, suffix), ()) if file not in files]
        preferred = [] if (name, "safetensors") in written else earlier.get((name, "safetensors"), [])
        if preferred and not _have_same_values([target / file for file in preferred], [new / file for file in files]):
            outdated += preferred
    return outdated


def _weights_in(folder: Path) -> dict[tuple[str, str], list[Path]]:
    """Shards and their index, by the model's name and the kind of file."""
    found = defaultdict(list)
    for match in filter(None, map(_WEIGHTS.fullmatch, os.listdir(folder))):
        found[match[1], match[2]].append(Path(match[0]))
    return found


def _have_same_values(safetensors: list[Path], bins: list[Path]) -> bool:
    """As they do if a script saves one model in both kinds of file."""
    pickled: dict[str, torch.Tensor] = {}
    for file in (file for file in bins if file.suffix == ".bin"):
        pickled |= torch.load(file, "cpu", weights_only=True, mmap=True)
    try:
        stored = index_files(map(str, safetensors))
    except OSError:  # It is damaged.
        return False
    return all(key in pickled and bytes_of(each) == bytes_of(pickled[key]) for key, each in stored.items())
