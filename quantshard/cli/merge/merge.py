"""A merge from end to end. Everything that can be checked is, before the first byte is written."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from quantshard import log
from quantshard.checkpoint import Stored
from quantshard.cli.inputs import checkpoint_files, model_config, saved_quantization
from quantshard.cli.inputs.model_folder import ModelFolder, is_folder
from quantshard.cli.merge import (
    adapter_fields,
    completeness,
    decoding,
    out_folder,
    side_files,
    sources,
    target,
    tokens,
)
from quantshard.cli.merge.adapter_config import AdapterConfig
from quantshard.cli.merge.combining import Combination
from quantshard.cli.merge.shards import Shards
from quantshard.cli.merge.side_files import SideFile
from quantshard.cli.merge.values import check_adapter
from quantshard.errors import CommandError
from quantshard.formats import FLOATS, Settings

_DTYPE_FIELDS = ("dtype", "torch_dtype")


@dataclass(frozen=True)
class Options:
    revision: str | None
    dtype: str | None
    shard_bytes: int
    trust_remote_code: bool


@dataclass(frozen=True)
class Merge:
    out: Path
    folders: list[Path]
    """The base's and the adapter's."""
    shards: Shards
    weight_files: list[Path]
    files: side_files.Files
    config: SideFile
    description: str

    def write(self) -> str:
        """Returns a line for the user."""
        contents = {name: each.read() for name, each in self.files.items()}
        size = self.shards.nbytes + sum(map(len, contents.values())) + len(self.config.read())
        with out_folder.filling(self.out, size, out_folder.mode_for(self.folders)) as folder:
            out_folder.write_config(folder, self.config.read(), out_folder.mode_for([self.config.source]))
            for name, data in contents.items():
                out_folder.write_file(folder / name, data, out_folder.mode_for([self.files[name].source]))
            self.shards.write(folder, out_folder.mode_for(self.weight_files))
        return f"{self.out}: {self.description}, {log.format_bytes(size)}"


def prepare(base_name: str, adapter_name: str, out: Path, options: Options) -> Merge:
    out_folder.check(out, [Path(name) for name in (base_name, adapter_name) if is_folder(name)])
    adapter = sources.open_adapter(adapter_name)
    config = AdapterConfig(adapter_fields.read(adapter))
    base = sources.open_base(base_name, options.revision, config)
    out_folder.check(out, folders := [base.path, adapter.path])
    fields = model_config.read_fields(base)
    settings = _take_quantization(base, fields)
    base_config = model_config.load(base, fields, options.trust_remote_code)
    files = side_files.collect(base, adapter, fields)
    changes = checkpoint_files.weights_of(adapter, checkpoint_files.ADAPTER_FILES)
    if not changes.tensors:
        raise CommandError(f"{adapter_name} has no tensors")
    named = fields.pop("transformers_weights", None)
    stored = checkpoint_files.weights_of(base, [str(named)] if named else checkpoint_files.MODEL_FILES)
    try:
        dtype = _settle_dtype(fields, options.dtype, stored.tensors, is_quantized=bool(settings))
        candidates = target.adapt(target.Base(base_name, base_config, fields, dtype), config, changes.tensors)
        model = completeness.first_complete(candidates, config, stored.tensors)
        check_adapter(model, changes.tensors)
        tensors: Any = decoding.decoded(model.names, stored.tensors, settings, dtype) if settings else stored.tensors
        combination = Combination(model, config, tensors, dtype)
    except re.error as error:
        raise CommandError(f"a config has a pattern that is no regular expression: {error.pattern!r}") from error
    except ValueError as error:
        raise CommandError(str(error)) from error
    _refuse_missing(model, combination.missing)
    files |= _follow_tokenizer(model, base, adapter, files)

    shards = Shards(combination.entries(casts_all=options.dtype is not None), options.shard_bytes)
    description = f"{type(model.names.model).__name__} in {_name(dtype)}"
    if model.fields.get("id2label") != fields.get("id2label"):
        description += ", with labels named LABEL_0 and so on"
    config_file = SideFile(base.file("config.json")).with_fields(model.fields)
    return Merge(out, folders, shards, [*stored.files, *changes.files], files, config_file, description)


def _refuse_missing(model: target.Adapted, missing: list[str]) -> None:
    """transformers would fill them with random values, unless the model computes them, as it does some positions."""
    computed = getattr(model.names.model, "_keys_to_ignore_on_save", None) or ()
    if missing := [key for key in missing if key not in computed]:
        more = f" (and {len(missing) - 1} more)" if missing[1:] else ""
        raise CommandError(
            f"the base has no {missing[0]}{more}, so the merged {type(model.names.model).__name__} would have random "
            "weights. Check the architectures in the base's config, or save those layers with modules_to_save."
        )


def _follow_tokenizer(
    model: target.Adapted, base: ModelFolder, adapter: ModelFolder, files: side_files.Files
) -> side_files.Files:
    """If the adapter brings a tokenizer, this adjusts the config's fields to it, and returns the files that change."""
    if not any(files.get(name) == each for name, each in side_files.tokenizer_of(adapter).items()):
        return {}
    own, inherited = tokens.Tokens(files), tokens.Tokens(side_files.tokenizer_of(base))
    tokens.check_size(own, inherited, model.names.model.config)
    if model.has_new_head and model.fields.get("pad_token_id") is None:  # A classifier needs it to take a batch.
        model.fields["pad_token_id"] = own.id_of("pad_token")
    return tokens.stopping_at_the_end(own, inherited, model.names.model, files, SideFile(base.file("config.json")))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _take_quantization(base: ModelFolder, fields: dict[str, Any]) -> Settings:
    """Returns the base's quantization config, and removes it from `fields`."""
    settings = saved_quantization.settings_of(base, fields, "Merge into the 16-bit base.")
    for each in model_config.holders(fields):
        for name in (*saved_quantization.KEYS, "_pre_quantization_dtype"):
            each.pop(name, None)
    return settings


def _settle_dtype(fields: dict[str, Any], asked: str | None, stored: Stored, is_quantized: bool) -> torch.dtype:
    """As transformers' "auto" does, but a quantized base gets 16 bits. It is written into `fields`."""
    floats = (each.dtype for each in stored.values() if each.dtype in FLOATS and len(each.shape) > 1)
    stated = (str(each.get(name)) for each in model_config.holders(fields) for name in _DTYPE_FIELDS)
    name = asked or next(
        (each for each in stated if each in list(map(_name, FLOATS))), _name(next(floats, torch.bfloat16))
    )
    name = "bfloat16" if is_quantized and not asked and name not in ("float16", "bfloat16") else name
    for each in [fields, *(own for own in fields.values() if isinstance(own, dict))]:
        each.update({field: name for field in _DTYPE_FIELDS if field in each})
    if fields.keys().isdisjoint(_DTYPE_FIELDS):
        fields["torch_dtype"] = name  # Every release reads this name.
    return getattr(torch, name)
