"""Finds the files with a model's or an adapter's weights, and the tensors in them."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch

from quantshard.checkpoint import Stored, index_files
from quantshard.cli.inputs.model_folder import ModelFolder
from quantshard.errors import CommandError, one_line

MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def headers_in(folder: ModelFolder) -> Stored:
    """The tensors of a local model, with shapes and dtypes but unread. Empty if it has no safetensors file."""
    single, index = MODEL_FILES[:2]
    names = {*_weight_map(folder, index).values()} if folder.has(index) and not folder.has(single) else {single}
    return weights_of(folder, [single, index])[0] if any(map(folder.has, names)) else {}


def weights_of(folder: ModelFolder, choices: Sequence[str]) -> tuple[Stored, list[Path]]:
    """The tensors by key, and their files, for the first file or index of `choices` that exists.

    It downloads the files, but reads only their headers. If a tensor is in several files, the index picks the copy.
    """
    for choice in choices:
        folder.fetch([choice])
        if folder.has(choice):
            weight_map = _weight_map(folder, choice) if choice.endswith(".json") else {}
            folder.fetch(names := sorted(set(weight_map.values())) or [choice])
            path_of = {name: folder.file(name) for name in names}
            files = {path: _tensors_in(path) for path in sorted(set(path_of.values()))}
            found = {key: tensor for tensors in files.values() for key, tensor in tensors.items()}
            named = {key: files[path_of[name]][key] for key, name in weight_map.items() if key in files[path_of[name]]}
            return found | named, list(files)
    raise CommandError(f"{folder.name} has no {choices[0]}, and no other weights that can be read")


def _weight_map(folder: ModelFolder, index: str) -> dict[str, str]:
    """The name of each tensor's file, as an index gives it."""
    weight_map = folder.fields(index).get("weight_map")
    if not (
        weight_map and isinstance(weight_map, dict) and all(isinstance(name, str) for name in weight_map.values())
    ):
        raise CommandError(f"{folder.file(index)} has no weight_map from tensors' names to files' names")
    return weight_map


def _tensors_in(path: Path) -> Stored:
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise CommandError(f"cannot read {path}: there is no such file")
    try:
        if path.suffix == ".safetensors":
            return dict(index_files([str(path)]))
        loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {key: tensor.detach() for key, tensor in loaded.items()}
    except Exception as error:
        raise CommandError(f"cannot read {path}: {one_line(error)}") from error
