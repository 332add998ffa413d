"""Finds the files of a model or an adapter, in a folder or on the hub, and the tensors in them."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch

from quantshard import core
from quantshard.empty_model import is_folder, one_line
from quantshard.errors import CommandError
from quantshard.json_file import read_json
from quantshard.merging import side_files
from quantshard.merging.lazy import Saved

Tensors = dict[str, Saved]

MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def folder_of(name: str, revision: str | None = None) -> Path:
    """Of a hub name, only the small files are fetched yet."""
    if is_folder(name):
        return Path(name)
    return _download(name, revision, ["config.json", "adapter_config.json", "*.index.json", *side_files.PATTERNS])


def _download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:
        raise CommandError(f"{name} is no folder, and cannot be fetched from the hub: {one_line(error)}") from error


def tensors_of(name: str, folder: Path, choices: Sequence[str]) -> Tensors:
    """From the first of `choices` that is there. Nothing is read but the headers."""
    for choice in choices:
        files = [choice]
        if choice.endswith(".json"):
            if not (folder / choice).is_file():
                continue
            files = sorted(set(read_json(folder / choice).get("weight_map", {}).values()))
        if not is_folder(name):
            _download(name, folder.name, files)  # A snapshot's folder is named for its commit.
        if (folder / choice).is_file():
            return {key: tensor for file in files for key, tensor in _tensors_in(folder / file).items()}
    raise CommandError(f"{name} has no {choices[0]}, and no other weights that can be read")


def _tensors_in(path: Path) -> Tensors:
    try:
        if path.suffix == ".safetensors":
            return dict(core.index_files([str(path)]))
        loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {key: tensor.detach() for key, tensor in loaded.items()}
    except Exception as error:
        raise CommandError(f"cannot read {path}: {one_line(error)}") from error
