"""Reads an adapter's base record, and refuses a base that is not the one in it."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from quantshard.checkpoint import Stored, fingerprint
from quantshard.cli.inputs.model_folder import ModelFolder
from quantshard.errors import CommandError
from quantshard.formats import Settings
from quantshard.mapping.key_map import PER_EXPERT, KeyMap
from quantshard.saving import base_record

_INSIST = "To merge all the same, pass --allow-other-base."


class Record(NamedTuple):
    """The fields of a base record that a merge uses. docs/saving.md describes them."""

    stored_format: str | None
    fingerprint: fingerprint.Fingerprint
    quantization: dict[str, Any] | None = None
    id2label: dict[str, str] | None = None
    edited: list[str] | None = None
    is_outdated: bool = False
    """Whether the adapter's weights have changed since. It is then used only to recognise the base."""


def _is_object(value: Any, **kinds: type) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(name), kind) for name, kind in kinds.items())


def _is_sample(value: Any) -> bool:
    is_object = _is_object(value, shape=list, is_float=bool, crc32=int)
    return is_object and len(value["shape"]) < 64 and all(isinstance(size, int) for size in value["shape"])


def _is_quantization(value: Any) -> bool:
    is_object = _is_object(value, config=dict, dtype=str, weights=list)
    return is_object and all(isinstance(key, str) for key in value["weights"])


_SCHEMA: dict[str, Callable[[Any], bool]] = {
    "stored_format": lambda value: isinstance(value, str | None),
    "fingerprint": lambda value: isinstance(value, dict) and all(map(_is_sample, value.values())),
    "quantization": lambda value: value is None or _is_quantization(value),
    "id2label": lambda value: isinstance(value, dict | None),
    "edited": lambda value: value is None or (isinstance(value, list) and all(isinstance(key, str) for key in value)),
}


def read_record(adapter: ModelFolder, weights: Path, is_overridden: bool) -> Record | None:
    """The record of the adapter whose tensors are in the file `weights`. None if it has none.

    `is_overridden` says that the user has named the values to merge onto.
    """
    if not adapter.has(base_record.FILE):
        return None
    fields, path = adapter.fields(base_record.FILE), adapter.file(base_record.FILE)
    if (version := fields.get("version")) != base_record.VERSION:
        raise CommandError(
            f"{path} has version {version!r:.20}, but this release reads only {base_record.VERSION}. Upgrade "
            "quantshard, or delete the file and use --onto."
        )
    for name in (name for name, is_valid in _SCHEMA.items() if not is_valid(fields.get(name))):
        raise CommandError(f"{path} is damaged: its {name} is not valid. Delete the file, and use --onto.")
    record = Record(**{name: fields.get(name) for name in _SCHEMA})  # type: ignore[arg-type]
    if fields.get("adapter_crc32") == base_record.file_checksum(weights):
        return record
    if record.quantization and not is_overridden:
        raise CommandError(
            f"{weights.name} was changed, or saved again without quantshard, after {path} was written. Say what the "
            "adapter was trained on with --onto: original for the base as it is stored, or nf4+double, say."
        )
    return Record(record.stored_format, record.fingerprint, edited=record.edited, is_outdated=True)


def check_base(
    record: Record, name: str, key_map: KeyMap, tensors: Stored, settings: Settings, is_overridden: bool
) -> None:
    """Refuse the base `name`, with these `tensors` and quantization `settings`, unless the record describes it."""
    stored_format = base_record.format_name(settings)
    # Unpatched transformers may know a format by another name, so equal keys and shapes count too.
    has_all = all(key in tensors and _is_alike(each, tensors[key]) for key, each in record.fingerprint.items())
    is_same_format = stored_format == record.stored_format or bool(record.fingerprint and has_all)
    if not (is_same_format or (is_overridden and not settings)):  # The 16-bit original is what --onto is for.
        advice = _INSIST if settings else "If this is its 16-bit original, pass --onto original."
        raise CommandError(
            f"the adapter was trained on a checkpoint in {record.stored_format or '16 bits'}, but {name} is in "
            f"{stored_format or '16 bits'}. Name that checkpoint as the base. {advice}"
        )
    by_model_key: dict[str, str] = {}
    if not record.fingerprint.keys() <= tensors.keys():  # A copy may have been saved with newer names.
        by_model_key = {key_map.target(key).key: key for key in tensors if not PER_EXPERT.fullmatch(key)}
    compared = 0
    for key, sample in record.fingerprint.items():
        own = key if key in tensors else _renamed(key_map, key, by_model_key)
        if own is None or not (is_same_format or (sample["is_float"] and _is_alike(sample, tensors[own]))):
            continue
        if fingerprint.checksum(tensors[own], sample["shape"]) != sample["crc32"]:
            raise CommandError(
                f"{name} is not the model that the adapter was trained on: its {own} has other values. {_INSIST}"
            )
        compared += 1
    if record.fingerprint and not compared:
        raise CommandError(f"{name} has none of the tensors of the model that the adapter was trained on. {_INSIST}")


def check_edits(record: Record, saved: Collection[str]) -> None:
    """Refuse an adapter whose base was changed in memory, unless it has those weights in full, among `saved`."""
    if lost := [key for key in record.edited or () if key not in saved]:
        more = f" and {len(lost) - 1} more" if lost[1:] else ""
        raise CommandError(
            f"the training script changed {lost[0]}{more} after the load, and the adapter does not hold those values. "
            "Make the same change to the base, save it, and name that copy with --allow-other-base."
        )


def _renamed(key_map: KeyMap, key: str, by_model_key: dict[str, str]) -> str | None:
    """The base's key for the same tensor, if transformers only renames both."""
    own = by_model_key.get((target := key_map.target(key)).key)
    return None if own is None or target.converter or key_map.target(own).converter else own


def _is_alike(sample: dict[str, Any], tensor: Any) -> bool:
    return (sample["is_float"], sample["shape"]) == (fingerprint.is_float(tensor), list(tensor.shape))
