"""Lists the tensors of a checkpoint's file before transformers loads it."""

from typing import Any

from quantshard.checkpoint import index_files
from quantshard.loading.load import current_load


def tensors_in(file: str) -> dict[str, Any]:
    """The file's tensors by key, without reading their data. A .bin file is memory-mapped."""
    from transformers.modeling_utils import load_state_dict

    try:
        if file.endswith(".bin"):
            return load_state_dict(file)
        return load.stored_in(file) if (load := current_load.get()) else index_files([file])
    except Exception:  # The load itself says what is wrong with the file.
        return {}
