"""A merge from end to end. Everything that can be checked is, before the first byte is written."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from quantshard import core, empty_model, log
from quantshard.errors import CommandError
from quantshard.json_file import read_json
from quantshard.merging import completeness, decoding, out_folder, side_files, sources, target, warn
from quantshard.merging.adapter_config import AdapterConfig
from quantshard.merging.combining import Combination
from quantshard.merging.shards import Shards

_DTYPE_FIELDS = ("dtype", "torch_dtype")


@dataclass(frozen=True)
class Merge:
    out: Path
    shards: Shards
    files: dict[str, bytes]
    config: bytes
    description: str

    def write(self) -> str:
        """Returns a line for the user."""
        size = self.shards.nbytes + sum(map(len, self.files.values())) + len(self.config)
        with out_folder.filling(self.out, size, self.config) as folder:
            for name, data in self.files.items():
                out_folder.write_file(folder / name, data)
            self.shards.write(folder)
        return f"{self.out}: {self.description}, {log.format_bytes(size)}"


def prepare(base: str, adapter: str, out: str, dtype: str | None, shard_bytes: int, trust_remote_code: bool) -> Merge:
    out_folder.check(Path(out), [Path(name) for name in (base, adapter) if empty_model.is_folder(name)])
    adapter_folder = sources.folder_of(adapter)
    config = AdapterConfig(adapter_folder, adapter)
    base_folder = sources.folder_of(
        base, config.get("revision") if config.get("base_model_name_or_path") == base else None
    )
    out_folder.check(Path(out), [base_folder, adapter_folder])
    base_config = empty_model.read_config(str(base_folder), trust_remote_code)
    changes = sources.tensors_of(adapter, adapter_folder, sources.ADAPTER_FILES)
    if not changes:
        raise CommandError(f"{adapter} has no tensors")
    try:
        settings = _take_quantization(fields := read_json(base_folder / "config.json"))
        named = fields.pop("transformers_weights", None)
        stored = sources.tensors_of(base, base_folder, [named] if named else sources.MODEL_FILES)
        chosen = _settle_dtype(fields, dtype, stored, is_quantized=bool(settings))
        model = target.adapt(target.Base(base, base_config, fields, chosen), config, changes)
        completeness.check(model, config)
        tensors: Any = decoding.decoded(model.names, stored, settings, chosen) if settings else stored
        combination = Combination(model, config, tensors, chosen)
    except re.error as error:
        raise CommandError(f"{adapter} has a pattern that is no regular expression: {error.pattern!r}") from error
    except ValueError as error:
        raise CommandError(str(error)) from error
    if missing := combination.missing:
        absence = f"the base has no {missing[0]}" + (f" (and {len(missing) - 1} more)" if missing[1:] else "")
        if settings or any(part.isdigit() for key in missing for part in key.split(".")):
            raise CommandError(f"{absence}, so the merged model would be incomplete")
        warn(f"{absence}, so neither has the merged model")
    side_files.check_tokenizer(base_folder, adapter_folder, target.vocabulary_of(model.names.model.config))

    if model.has_new_head and model.fields.get("pad_token_id") is None:  # A classifier needs it to take a batch.
        model.fields["pad_token_id"] = side_files.special_token(adapter_folder, "pad_token")

    shards = Shards(combination.entries(casts_all=dtype is not None), shard_bytes)
    files, text = side_files.collect(base_folder, adapter_folder), json.dumps(model.fields, indent=2) + "\n"
    return Merge(Path(out), shards, files, text.encode(), f"{type(model.names.model).__name__} in {_name(chosen)}")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _take_quantization(fields: dict[str, Any]) -> core.Settings:
    holders = target.holders(fields)
    found = [each.pop(name, None) for each in holders for name in ("quantization_config", "compression_config")]
    for each in holders:
        each.pop("_pre_quantization_dtype", None)
    settings: core.Settings = next(filter(None, found), {})
    if settings:
        decoding.format_of(settings)  # Refuses before the weights are fetched.
    return settings


def _settle_dtype(fields: dict[str, Any], asked: str | None, stored: core.Stored, is_quantized: bool) -> torch.dtype:
    """As transformers' "auto" does, but a quantized base gets 16 bits. It is written into `fields`."""
    floats = (each.dtype for each in stored.values() if each.dtype in core.FLOATS and len(each.shape) > 1)
    stated = (str(each.get(name)) for each in target.holders(fields) for name in _DTYPE_FIELDS)
    name = asked or next(
        (each for each in stated if each in list(map(_name, core.FLOATS))), _name(next(floats, torch.bfloat16))
    )
    name = "bfloat16" if is_quantized and not asked and name not in ("float16", "bfloat16") else name
    for each in [fields, *(own for own in fields.values() if isinstance(own, dict))]:
        each.update({field: name for field in _DTYPE_FIELDS if field in each})
    if fields.keys().isdisjoint(_DTYPE_FIELDS):
        fields["torch_dtype"] = name  # Every release reads this name.
    return getattr(torch, name)
