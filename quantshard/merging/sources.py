"""Opens the base and the adapter, in a folder or on the hub, and finds the tensors in them."""

import shlex
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from quantshard import core, model_config
from quantshard.empty_model import one_line
from quantshard.errors import CommandError
from quantshard.merging import adapter_fields, side_files
from quantshard.merging.adapter_config import AdapterConfig
from quantshard.merging.lazy import Saved
from quantshard.model_folder import ModelFolder, is_commit, is_folder

MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class Weights(NamedTuple):
    tensors: dict[str, Saved]
    files: list[Path]


def open_adapter(name: str) -> ModelFolder:
    """From the hub, this fetches only the small files."""
    return ModelFolder.open(name, None, [adapter_fields.FILE, *side_files.PATTERNS])


def open_base(name: str, revision: str | None, adapter: AdapterConfig) -> ModelFolder:
    """At `revision`, or else at the one that the adapter records. From the hub, this fetches only the small files."""
    recorded, trained_on = adapter.get("revision"), adapter.get("base_model_name_or_path") or name
    is_same_repository = trained_on.lower() == name.lower()
    if recorded and not is_folder(name):
        if revision is None and not is_same_repository:
            raise CommandError(
                f"the adapter was trained on revision {recorded} of {trained_on}. Say which revision of {name} has "
                f"those weights, as in --revision {shlex.quote(recorded)}"
            )
        # A branch may have moved since the training, so a commit may stand in for it.
        if is_same_repository and revision not in (None, recorded) and not is_commit(revision or ""):
            raise CommandError(
                f"the adapter was trained on revision {recorded}, not {revision}. Leave --revision out."
            )
        revision = revision or recorded
    folder = ModelFolder.open(name, revision, [*model_config.FILES, "*.index.json", *side_files.PATTERNS])
    if (snapshot := folder.snapshot) and is_commit(recorded or "") and snapshot.name != recorded:
        repository = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
        if repository.lower() == trained_on.lower():
            raise CommandError(
                f"the adapter was trained on commit {recorded}, but {name} is {snapshot.name}. Name the base as "
                f"{shlex.quote(trained_on)}, without --revision."
            )
    return folder


def weights_of(folder: ModelFolder, choices: Sequence[str]) -> Weights:
    """From the first of `choices` that is there. Nothing is read but the headers."""
    for choice in choices:
        folder.fetch([choice])
        if folder.has(choice):
            folder.fetch(names := _shards_in(folder, choice) if choice.endswith(".json") else [choice])
            files = sorted(set(map(folder.file, names)))
            return Weights({key: tensor for path in files for key, tensor in _tensors_in(path).items()}, files)
    raise CommandError(f"{folder.name} has no {choices[0]}, and no other weights that can be read")


def _shards_in(folder: ModelFolder, index: str) -> list[str]:
    places = folder.fields(index).get("weight_map")
    if not (places and isinstance(places, dict) and all(isinstance(name, str) for name in places.values())):
        raise CommandError(f"{folder.file(index)} has no weight_map from tensors' names to files' names")
    return sorted(set(places.values()))


def _tensors_in(path: Path) -> dict[str, Saved]:
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise CommandError(f"cannot read {path}: there is no such file")
    try:
        if path.suffix == ".safetensors":
            return dict(core.index_files([str(path)]))
        loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {key: tensor.detach() for key, tensor in loaded.items()}
    except Exception as error:
        raise CommandError(f"cannot read {path}: {one_line(error)}") from error
