"""Reads the small files that the commands are given: configs, indexes and tokenizers."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantshard.cli import limits
from quantshard.errors import CommandError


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
