"""Lists the tensors of a checkpoint's file before transformers loads it.

A file that cannot be read counts as empty, since the load itself says what is wrong with it.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from quantshard.checkpoint import index_files, index_keys


def tensors_in(file: str) -> dict[str, Any]:
    """The file's tensors by key, without reading their data. A .bin file is memory-mapped."""
    from transformers.modeling_utils import load_state_dict

    with suppress(Exception):
        return load_state_dict(file) if file.endswith(".bin") else index_files([file])
    return {}


def keys_in(file: str) -> Collection[str]:
    with suppress(Exception):
        return index_keys(file) if file.endswith(".safetensors") else dict.fromkeys(tensors_in(file))
    return ()
