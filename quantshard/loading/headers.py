"""Lists the tensors of a checkpoint before transformers loads them."""

from collections.abc import Mapping
from typing import Any

from quantshard.checkpoint import index_files
from quantshard.loading.load import current_load, sharded_load


def tensors_in(file: str) -> dict[str, Any]:
    """The file's tensors by key, without reading their data. A .bin file is memory-mapped."""
    from transformers.modeling_utils import load_state_dict

    try:
        if file.endswith(".bin"):
            return load_state_dict(file)
        return load.stored_in(file) if (load := current_load.get()) else index_files([file])
    except Exception:  # The load itself says what is wrong with the file.
        return {}


def checkpoint_tensors(state_dict: Mapping[str, Any] | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors that `_load_pretrained_model` is about to load, given its arguments. None of their data is read."""
    if not state_dict and (load := sharded_load()) and load.stored:
        return load.stored
    files = options.get("checkpoint_files") or options.get("resolved_archive_file") or ()
    in_files = (tensors_in(str(file)) for file in ([files] if isinstance(files, str) else files))
    tensors = state_dict or {key: tensor for each in in_files for key, tensor in each.items()}
    return {key: tensor for key, tensor in tensors.items() if hasattr(tensor, "dtype")}
