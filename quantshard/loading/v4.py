"""Shards each parameter as transformers 4 loads it. That loader takes a file per call, so we feed it by module."""

from collections import defaultdict
from typing import Any

from torch import nn

from quantshard.loading.load import sharded_load
from quantshard.mapping.key_map import module_of
from quantshard.patching import Hook, Proceed, before


def _load_file(proceed: Proceed, model: nn.Module, state_dict: dict[str, object], shard_file: str = "") -> object:
    load = sharded_load()
    if load is None or not state_dict:
        return proceed()
    load.check_checkpoint(state_dict, load.stored_in(shard_file), [shard_file] if shard_file else load.files)
    keys_by_module = defaultdict(list)
    for key in state_dict:
        keys_by_module[module_of(key)].append(key)
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, keys in keys_by_module.items():
        module = modules.get(path, modules.get(path.removeprefix(model.base_model_prefix).removeprefix(".")))
        before = dict(module._parameters) if module is not None else {}
        result = proceed(state_dict={key: state_dict[key] for key in keys})
        for name, parameter in before.items():
            if module is not None and module._parameters[name] is not parameter:
                load.keep_shard(module, f"{path}.{name}")
        load.progress.count(keys)
    return result


def _note_files(checkpoint_files: Any = None, resolved_archive_file: Any = None) -> None:
    """Note the checkpoint's files. Releases before 4.50 use the second name, and a string for a single file."""
    if load := sharded_load():
        files = checkpoint_files or resolved_archive_file or []
        load.files = list(map(str, [files] if isinstance(files, str) else files))
        load.progress.start(load.files)


HOOKS = (
    before("transformers.modeling_utils:PreTrainedModel._load_pretrained_model", _note_files, "transformers<5"),
    Hook("transformers.modeling_utils:_load_state_dict_into_meta_model", _load_file, "transformers<5"),
)
