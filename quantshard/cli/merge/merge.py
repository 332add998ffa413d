"""Runs a merge from start to end. All checks that can be made in advance come before the first write."""

import re
import shlex
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from quantshard import log
from quantshard.architectures import builtin_fields
from quantshard.checkpoint import Stored
from quantshard.cli.inputs import checkpoint_files, model_config
from quantshard.cli.inputs.model_folder import ModelFolder, is_commit, is_folder
from quantshard.cli.merge import (
    adapter_checks,
    adapter_config,
    dequantize,
    merged_tensors,
    out_folder,
    safetensors_writer,
    side_files,
    tokenizer_ids,
    trained_model,
)
from quantshard.errors import CommandError
from quantshard.formats import FLOATS

_DTYPE_FIELDS = ("dtype", "torch_dtype")
_DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in FLOATS}


def merge(options: Namespace, before_writing: Callable[[], object]) -> str:
    """Merge as the command line's `options` say, and return a summary for the user."""
    out = Path(options.out)
    out_folder.check(out, [Path(name) for name in (options.base, options.adapter) if is_folder(name)])
    adapter = ModelFolder.open(options.adapter, None, [adapter_config.FILE, *side_files.PATTERNS])
    config = adapter_config.AdapterConfig(adapter)
    base = _open_base(options.base, options.revision, config)
    out_folder.check(out, [base.path, adapter.path])
    fields = model_config.read_fields(base)
    quant_config = dequantize.pop_quantization_config(base, fields)
    base_config = model_config.load(base, fields, options.trust_remote_code)
    fields |= builtin_fields(fields, transformers.CONFIG_MAPPING)  # Unpatched, it would leave Kimi's experts random.
    files = side_files.collect(base, adapter, fields)
    adapter_weights, adapter_files = checkpoint_files.weights_of(adapter, checkpoint_files.ADAPTER_FILES)
    adapter_weights = {key: each for key, each in adapter_weights.items() if not _is_packed_head(key, each)}
    if not adapter_weights:
        raise CommandError(f"{adapter.name} has no tensors")
    named = fields.pop("transformers_weights", None)  # A config may name its weight file.
    base_weights, base_files = checkpoint_files.weights_of(
        base, [str(named)] if named else checkpoint_files.MODEL_FILES
    )

    is_quantized = bool(quant_config) and any(map(dequantize.has_quantized_dtype, base_weights.values()))
    try:
        dtype = _set_dtype(fields, options.dtype, base_weights, is_quantized)
        base_model = trained_model.BaseModel(base.name, base_config, fields, dtype)
        candidates = trained_model.candidates(base_model, config, adapter_weights)
        trained = adapter_checks.first_if_complete(candidates, base_weights)
        adapter_checks.check_values(trained, adapter_weights)
        tensors = dequantize.dequantized(trained.key_map, base_weights, quant_config, dtype)
        merged = merged_tensors.MergedTensors(trained, tensors, dtype)
    except re.error as error:
        raise CommandError(f"a config has a pattern that is no regular expression: {error.pattern!r}") from error
    except ValueError as error:
        raise CommandError(str(error)) from error
    files |= tokenizer_ids.follow_adapter_tokenizer(trained, base, adapter, files)
    files[out_folder.CONFIG] = side_files.SideFile(base.file("config.json")).with_fields(trained.fields)
    writer = safetensors_writer.Writer(merged.outputs(options.dtype is not None), int(options.shard_size * 2**30))

    before_writing()
    contents = {name: file.read() for name, file in files.items()}
    size = writer.nbytes + sum(map(len, contents.values()))
    with out_folder.staged(out, size, out_folder.mode_for([base.path, adapter.path])) as folder:
        for name, data in contents.items():
            out_folder.write_file(folder / name, data, out_folder.mode_for([files[name].source]))
        writer.write(folder, out_folder.mode_for([*base_files, *adapter_files]))
    note = "" if trained.fields.get("id2label") == fields.get("id2label") else ", with labels named LABEL_0 and so on"
    return f"{out}: {type(trained.key_map.model).__name__} in {_DTYPE_NAMES[dtype]}{note}, {log.format_bytes(size)}"


def _is_packed_head(key: str, tensor: Any) -> bool:
    """Whether it is the packed bytes of the base's own head, which 0.1.0 saved along with a LoRA on that head."""
    return key.endswith(".weight") and tensor.dtype == torch.uint8 and len(tensor.shape) == 1


def _open_base(name: str, revision: str | None, config: adapter_config.AdapterConfig) -> ModelFolder:
    """Open the base at `revision`, or else at the one that the adapter records. Weights are not downloaded yet."""
    recorded, trained_on = config.get("revision"), config.get("base_model_name_or_path") or name
    is_same_repository = trained_on.lower() == name.lower()
    if recorded and not is_folder(name):
        if revision is None and not is_same_repository:
            raise CommandError(
                f"the adapter was trained on revision {recorded} of {trained_on}. Say which revision of {name} has "
                f"those weights, as in --revision {shlex.quote(recorded)}"
            )
        # A branch may have moved since the training, so the user may name a commit in its place.
        if is_same_repository and revision not in (None, recorded) and not is_commit(revision):
            raise CommandError(
                f"the adapter was trained on revision {recorded}, not {revision}. Leave --revision out."
            )
        revision = revision or recorded
    folder = ModelFolder.open(name, revision, [*model_config.FILES, "*.index.json", *side_files.PATTERNS])
    if (snapshot := folder.snapshot) and is_commit(recorded) and snapshot.name != recorded:
        repository = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
        if repository.lower() == trained_on.lower():
            raise CommandError(
                f"the adapter was trained on commit {recorded}, but {name} is {snapshot.name}. Name the base as "
                f"{shlex.quote(trained_on)}, without --revision."
            )
    return folder


def _set_dtype(fields: dict[str, Any], requested: str | None, stored: Stored, is_quantized: bool) -> torch.dtype:
    """Choose the output's dtype, and write it into config.json's `fields`.

    Unless one is `requested`, it is what transformers' `dtype="auto"` gives, but always 16 bits for a quantized base.
    """
    in_config = (part.get(field) for part in model_config.holders(fields) for field in _DTYPE_FIELDS)
    in_files = (_DTYPE_NAMES.get(tensor.dtype) for tensor in stored.values() if len(tensor.shape) > 1)
    name = next(str(each) for each in (requested, *in_config, *in_files, "bfloat16") if each in _DTYPE_NAMES.values())
    name = "bfloat16" if is_quantized and not requested and name != "float16" else name
    for part in [fields, *(value for value in fields.values() if isinstance(value, dict))]:
        part.update({field: name for field in _DTYPE_FIELDS if field in part})
    if fields.keys().isdisjoint(_DTYPE_FIELDS):
        fields["torch_dtype"] = name  # Every release of transformers reads this name.
    return getattr(torch, name)
