"""Reads the JSON files that the commands are given."""

import json
from pathlib import Path
from typing import Any

from quantshard.errors import CommandError


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise CommandError(f"{path} is not JSON: {error}") from error
    if not isinstance(fields, dict):
        raise CommandError(f"{path} is not a JSON object")
    return fields
