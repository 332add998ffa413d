"""If a tensor is in several files of a checkpoint, `from_pretrained` loads it from the file that the index names.

transformers uses the index only to find the files, and keeps the copy that it reads last. So the files are reordered.
"""

import graphlib
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from quantshard.checkpoint import Stored, bytes_of
from quantshard.loading.headers import tensors_in
from quantshard.patching import Hook, Patch, Proceed, patcher, scope


def _shard_files(proceed: Proceed) -> tuple[list[str], dict[str, Any]]:
    paths, metadata = proceed()
    if scope.is_disabled():
        return paths, metadata
    path_of = dict(zip(sorted(set(metadata["weight_map"].values())), sorted(paths), strict=True))
    files = {name: tensors_in(str(path)) for name, path in path_of.items()}
    return [path_of[name] for name in _reading_order(files, metadata["weight_map"])], metadata


def _reading_order(files: Mapping[str, Stored], weight_map: Mapping[str, str]) -> list[str]:
    """The files' names, in an order that puts each stale copy of a tensor before the one that the index names."""
    stale = [
        (key, name)
        for name, tensors in files.items()
        for key in tensors
        if weight_map.get(key, name) != name and key in files[weight_map[key]]
    ]

    def order(copies: Iterable[tuple[str, str]]) -> list[str]:
        sorter = graphlib.TopologicalSorter[str](dict.fromkeys(files, ()))
        for key, name in copies:
            sorter.add(weight_map[key], name)
        return list(sorter.static_order())

    try:
        return order(stale)
    except graphlib.CycleError:  # Equal copies may come in any order. Only now is it worth reading them.
        stale = [(key, name) for key, name in stale if _differ(files[name][key], files[weight_map[key]][key])]
    try:
        return order(stale)
    except graphlib.CycleError as error:
        first, second = error.args[1][:2]
        example = next(key for key, name in stale if (name, weight_map[key]) == (first, second))
        raise ValueError(
            f"The checkpoint's files hold stale copies of each other's tensors, such as {example} in {first}, which "
            f"the index puts in {second}. Save each file again with only the tensors that the index puts in it."
        ) from None


def _differ(one: Any, other: Any) -> bool:
    return (one.dtype, one.shape) != (other.dtype, other.shape) or bytes_of(one) != bytes_of(other)


def _load_last_copies(proceed: Proceed, checkpoint_files: Any = None, resolved_archive_file: Any = None) -> object:
    """Hide all but a tensor's last copy from transformers 4, which loads each, and would quantize only the first."""
    from transformers import modeling_utils

    files = checkpoint_files or resolved_archive_file or ()
    if scope.is_disabled() or not isinstance(files, list) or len(files) == 1:
        return proceed()
    keys = {file: list(tensors_in(str(file))) for file in files}
    last_file = {key: file for file in files for key in keys[file]}
    hidden = {(file, key) for file in files for key in keys[file] if last_file[key] != file}

    def load_file(load: Proceed, file: str, *args: object, **kwargs: object) -> dict[str, Any]:
        return {key: tensor for key, tensor in load(file, *args, **kwargs).items() if (file, key) not in hidden}

    with patcher.wrapping(modeling_utils, "load_state_dict", load_file) if hidden else nullcontext():
        return proceed()


PATCH = Patch(
    module=__name__,
    symptom="A stale copy of a tensor in another file silently replaces the one that the checkpoint's index names",
    landed=("transformers.modeling_utils:_order_shards_by_index",),
    hooks=(
        Hook("transformers.modeling_utils:get_checkpoint_shard_files", _shard_files),
        Hook(
            "transformers.modeling_utils:PreTrainedModel._load_pretrained_model", _load_last_copies, "transformers<5"
        ),
    ),
)
