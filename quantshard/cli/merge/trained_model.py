"""Rebuilds the model that an adapter was trained on, without values: the base, perhaps resized or with a new head."""

import copy
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from quantshard.cli import limits
from quantshard.cli.inputs import empty_model, model_config
from quantshard.cli.merge import adapter_config, adapter_tensors
from quantshard.errors import CommandError
from quantshard.mapping.key_map import KeyMap, key_map_for

_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
_GENERATORS = {"CAUSAL_LM": "AutoModelForCausalLM", "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM"}


class BaseModel(NamedTuple):
    """The base's name and config, and the dtype to build it in."""

    name: str
    config: Any
    fields: dict[str, Any]
    """The fields of config.json, without its quantization config."""
    dtype: torch.dtype
    trained_labels: dict[str, str] | None
    """The `id2label` of the model in training, if the adapter has recorded it."""

    def build(self, fields: dict[str, Any], model_class: Any) -> KeyMap:
        """Build `model_class` from these config fields, and return its key map. None means the base's own class."""
        with tempfile.TemporaryDirectory() as folder:  # transformers decodes infinities only when it reads a file.
            Path(folder, "config.json").write_text(json.dumps(fields))
            config = type(self.config).from_pretrained(folder)
        config.name_or_path = self.config.name_or_path
        for part in (config, *(getattr(config, name) for name in getattr(config, "sub_configs", ()))):
            if part is not None:
                setattr(part, "dtype" if hasattr(part, "dtype") else "torch_dtype", self.dtype)
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            return key_map_for(empty_model.build(config, self.name, model_class))
        finally:
            torch.set_default_dtype(default_dtype)


class TrainedModel:
    """A model without values, and what the adapter does to each of its parameters.

    Attributes:
        fields: The fields of the merged model's config.json.
        base_shapes: The shape of each parameter before any resizing.
        saved: The weights that the adapter has in full, by the model's keys.
        originals: The frozen originals of `modules_to_save`, if the adapter has them.
    """

    def __init__(
        self,
        base: BaseModel,
        model_class: Any,
        key_map: KeyMap,
        config: adapter_config.AdapterConfig,
        tensors: adapter_tensors.Tensors,
    ) -> None:
        self.base, self.model_class, self.key_map, self.adapter_config = base, model_class, key_map, config
        self.fields, self.has_numbered_labels = copy.deepcopy(base.fields), False
        self.base_shapes = {key: tensor.shape for key, tensor in key_map.empty.items()}
        self.saved, self.originals = adapter_tensors.full_weights(key_map, tensors)
        class_name = type(key_map.model).__name__
        is_other_class = model_class is not None and class_name not in (self.fields.get("architectures") or ())
        # A text model's class on a checkpoint that also has vision is no new head: the architecture stays.
        self.has_new_head = is_other_class and type(key_map.model.config) is type(base.config)
        if self.has_new_head:
            self.fields["architectures"] = [class_name]
        elif is_other_class and not key_map.model.can_generate():
            raise CommandError(f"{class_name} has a new head on a part of this model, which cannot be merged")
        self._resize()
        empty, labels = self.key_map.empty, self.key_map.model.config.num_labels
        for key, tensor in (*self.saved.items(), *self.originals.items()):
            adapter_tensors.check_shape(key, tensor, empty[key].shape)
        self.updates = adapter_tensors.AdapterUpdates(self.key_map, config, tensors)
        head_sizes = (labels,), (labels + 1,)  # A detector has one more output, for "no object".
        is_head_trained = any(empty[key].shape[:1] in head_sizes for key in (*self.saved, *self.updates.by_key))
        if ("id2label" in self.fields or base.trained_labels) and (self.has_new_head or is_head_trained):
            self._name_labels(labels)

    @property
    def vocab_size(self) -> int | None:
        config = self.key_map.model.config
        return getattr(getattr(config, "text_config", None) or config, "vocab_size", None)

    def _resize(self) -> None:
        """Give the model as many tokens and labels as the adapter's tensors have. Its config does not record them."""
        old_fields, empty = copy.deepcopy(self.fields), self.key_map.empty
        rows = {(empty[key].shape[0], each.shape[0]) for key, each in self.saved.items() if any(each.shape[:1])}
        new_sizes = {old: new for old, new in rows if old != new}
        if (vocab_size := self.vocab_size) is not None:
            tokens = self.adapter_config.trainable_tokens
            tokens = [token for listed in tokens.values() for token in listed] if isinstance(tokens, dict) else tokens
            if (size := new_sizes.get(vocab_size, max(vocab_size, max(tokens, default=0) + 1))) != vocab_size:
                for part in (parts := model_config.holders(self.fields)):
                    if "vocab_size" in part or part is parts[-1]:
                        part["vocab_size"] = size
        if labels := new_sizes.get(self.key_map.model.config.num_labels):
            if labels > limits.LABELS:
                raise CommandError(f"the adapter's head has {labels:,} labels; the limit is {limits.LABELS:,}")
            self._name_labels(labels)
        if self.fields != old_fields:
            self.key_map = self.base.build(self.fields, self.model_class)

    def _name_labels(self, count: int) -> None:
        """Name the labels as in training, or else LABEL_0 and so on. The base's names may belong to another task."""
        numbers, recorded = list(map(str, range(count))), self.base.trained_labels or {}
        self.has_numbered_labels = recorded.keys() != set(numbers)
        names = [f"LABEL_{number}" if self.has_numbered_labels else str(recorded[number]) for number in numbers]
        self.fields.pop("num_labels", None)
        self.fields["id2label"] = dict(zip(numbers, names, strict=True))
        self.fields["label2id"] = {name: number for number, name in enumerate(names)}


def candidates(
    base: BaseModel, config: adapter_config.AdapterConfig, tensors: adapter_tensors.Tensors
) -> Iterator[TrainedModel]:
    """A model of each class in which all of the adapter's tensors have a place. Raises if there is none."""
    errors, classes = [], _possible_classes(base, config, tensors)
    for model_class in classes:
        try:
            key_map = base.build(base.fields, model_class)
        except CommandError as error:
            errors.append(error)
            continue
        try:
            yield TrainedModel(base, model_class, key_map, config, tensors)
        except adapter_tensors.NoMatchError as error:
            errors.append(error)
    if len(errors) == len(classes):
        raise errors[0]


def _possible_classes(
    base: BaseModel, config: adapter_config.AdapterConfig, tensors: adapter_tensors.Tensors
) -> list[Any]:
    """The classes that the adapter may have been trained on, the likeliest first. None means the base's own."""
    if (task := config.get("task_type")) in _HEADS:
        return [getattr(transformers, _HEADS[task])]
    names = str((config.get("auto_mapping") or {}).get("base_model_class")), _GENERATORS.get(task or "", "")
    named = [getattr(transformers, name) for name in names if hasattr(transformers, name)]
    own = empty_model.known_class(base.fields.get("architectures"))
    # A language model's layers would also fit a base that was saved without a head, or as a classifier.
    is_language_model = task in _GENERATORS or any(map(_can_generate, named))
    if is_language_model and own and not _can_generate(own):
        prefix = f"{adapter_tensors.PEFT_PREFIX}{getattr(own, 'base_model_prefix', '')}."
        if any(key.startswith(prefix) for key in tensors):
            return [*named, None]
    return [None, *named]


def _can_generate(model_class: Any) -> bool:
    """Whether it is a model that generates text. A config may also name something that is no model."""
    return hasattr(model_class, "can_generate") and model_class.can_generate()
