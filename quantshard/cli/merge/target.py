"""The model that an adapter was trained on, without weights: the base, perhaps with more tokens or another head."""

import copy
import functools
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from quantshard.cli import limits
from quantshard.cli.inputs import empty_model
from quantshard.cli.inputs.model_config import holders
from quantshard.cli.merge import changes
from quantshard.cli.merge.adapter_config import AdapterConfig
from quantshard.cli.merge.lazy import Saved
from quantshard.errors import CommandError
from quantshard.mapping.key_map import KeyMap, key_map_for

_HEADS = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification", "QUESTION_ANS": "QuestionAnswering"}
_GENERATORS = {"CAUSAL_LM": "CausalLM", "SEQ_2_SEQ_LM": "Seq2SeqLM"}


@dataclass(frozen=True)
class Base:
    name: str
    config: Any
    fields: dict[str, Any]
    """config.json, without its quantization."""
    dtype: torch.dtype

    def build(self, fields: dict[str, Any], model_class: Any) -> KeyMap:
        with tempfile.TemporaryDirectory() as folder:  # Only a file's fields are read in full, such as infinities.
            Path(folder, "config.json").write_text(json.dumps(fields))
            config = type(self.config).from_pretrained(folder)
        config.name_or_path = self.config.name_or_path
        for each in (config, *(getattr(config, name) for name in getattr(config, "sub_configs", ()))):
            if each is not None:
                setattr(each, "dtype" if hasattr(each, "dtype") else "torch_dtype", self.dtype)
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            return key_map_for(empty_model.build(config, self.name, model_class))
        finally:
            torch.set_default_dtype(before)


@dataclass(frozen=True)
class Adapted:
    names: KeyMap
    fields: dict[str, Any]
    saved: dict[str, Saved]
    originals: dict[str, Saved]
    edits: changes.Edits
    shapes_before: Mapping[str, torch.Size]
    """Of the parameters in the base's config."""
    has_new_head: bool
    rebuild: Callable[[dict[str, Any]], KeyMap]
    """Builds the same class from other fields."""


def adapt(base: Base, config: AdapterConfig, tensors: Mapping[str, Saved]) -> Iterator[Adapted]:
    """The adapter on each class in which all of its tensors have a place, the base's own first. It raises if none."""
    errors, classes = [], list(_classes(config))
    for model_class in classes:
        try:
            names = base.build(base.fields, model_class)
        except CommandError as error:
            errors.append(error)
            continue
        try:
            yield _adapt(base, names, model_class, config, tensors)
        except changes.NoMatchError as error:
            errors.append(error)
    if len(errors) == len(classes):
        raise errors[0]


def _classes(config: AdapterConfig) -> Iterator[Any]:
    """None stands for the base's own."""
    task = config.get("task_type")
    if task in _HEADS:
        yield getattr(transformers, f"AutoModelFor{_HEADS[task]}")
        return
    yield None
    if named := empty_model.known_class([str((config.get("auto_mapping") or {}).get("base_model_class"))]):
        yield named
    if task in _GENERATORS:
        yield getattr(transformers, f"AutoModelFor{_GENERATORS[task]}")


def _adapt(
    base: Base, names: KeyMap, model_class: Any, config: AdapterConfig, tensors: Mapping[str, Saved]
) -> Adapted:
    fields, model, before = copy.deepcopy(base.fields), names.model, {k: each.shape for k, each in names.empty.items()}
    saved, originals = changes.whole_tensors(names, tensors)
    # A text model's class on a checkpoint that also has vision leaves the checkpoint what it is.
    is_another = type(model).__name__ not in (fields.get("architectures") or ())
    if has_new_head := bool(model_class and is_another and type(model.config) is type(base.config)):
        fields["architectures"] = [type(model).__name__]
    elif model_class and is_another and not model.can_generate():
        raise CommandError(f"{type(model).__name__} has a new head on a part of this model, which cannot be merged")
    sizes = copy.deepcopy(fields)
    _resize(fields, names, config, saved)
    if fields != sizes:
        names = base.build(fields, model_class)
    for key, tensor in (*saved.items(), *originals.items()):
        changes.check_shape(key, tensor, names.empty[key].shape)
    edits, rebuild = changes.Edits(names, config, tensors), functools.partial(base.build, model_class=model_class)
    count = names.model.config.num_labels
    # A detector has one more output, for "no object".
    is_head_trained = any(names.empty[key].shape[:1] in ((count,), (count + 1,)) for key in (*saved, *edits.by_key))
    if "id2label" in fields and (has_new_head or is_head_trained):
        _number_labels(fields, count)
    return Adapted(names, fields, saved, originals, edits, before, has_new_head, rebuild)


def _resize(fields: dict[str, Any], names: KeyMap, config: AdapterConfig, saved: Mapping[str, Saved]) -> None:
    """The adapter's tensors tell how many tokens and labels there are. Its config does not."""
    rows = {(names.empty[key].shape[0], each.shape[0]) for key, each in saved.items() if each.shape and each.shape[0]}
    grown = {before: after for before, after in rows if before != after}
    if (vocabulary := vocabulary_of(names.model.config)) is not None:
        tokens = config.get("trainable_token_indices") or config.get("token_indices") or []
        tokens = [each for own in tokens.values() for each in own] if isinstance(tokens, dict) else tokens
        if (size := grown.get(vocabulary, max(vocabulary, max(tokens, default=0) + 1))) != vocabulary:
            for each in holders(fields):
                if "vocab_size" in each or each is holders(fields)[-1]:
                    each["vocab_size"] = size
    if labels := grown.get(names.model.config.num_labels):
        if labels > limits.LABELS:
            raise CommandError(f"the adapter's head has {labels:,} labels; the limit is {limits.LABELS:,}")
        _number_labels(fields, labels)


def _number_labels(fields: dict[str, Any], count: int) -> None:
    """peft saves no names, and the base's may be those of another task."""
    fields.pop("num_labels", None)
    fields["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
    fields["label2id"] = {label: int(number) for number, label in fields["id2label"].items()}


def vocabulary_of(config: Any) -> int | None:
    return getattr(getattr(config, "text_config", None) or config, "vocab_size", None)
