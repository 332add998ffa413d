"""Reads and validates adapter_config.json, and answers what it says about a module, by peft's rules."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from packaging.version import Version

from quantshard.cli import limits
from quantshard.cli.inputs.model_folder import ModelFolder
from quantshard.errors import CommandError

FILE = "adapter_config.json"
_NAME_LISTS = ("target_modules", "exclude_modules", "target_parameters", "modules_to_save")
_LITERAL_PATTERN = re.compile(r"(?:\^|\.\*)?((?:\w|\\?\.)+)\$?")
"""Matches a pattern that only spells out the end of a path, such as `^model.layers.3.mlp.up_proj`."""

_Validator = Callable[[Any], bool]


def _integer(least: int, most: int) -> _Validator:
    return lambda value: type(value) in (int, float) and least <= value <= most and value % 1 == 0


def _instance(kind: type) -> _Validator:
    return lambda value: isinstance(value, kind)


def _list_of(is_valid: _Validator) -> _Validator:
    return lambda value: isinstance(value, list) and all(map(is_valid, value))


def _object_of(is_valid: _Validator) -> _Validator:
    return lambda value: isinstance(value, dict) and all(map(is_valid, value.values()))


def _either(first: _Validator, second: _Validator) -> _Validator:
    return lambda value: first(value) or second(value)


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= limits.DIMENSION  # NaN fails too.


_is_rank, _is_layer = _integer(1, limits.LORA_RANK), _integer(0, limits.LAYERS)
_are_tokens = _list_of(lambda value: type(value) is int and 0 <= value <= limits.DIMENSION)
_SCHEMA: tuple[tuple[str, _Validator, str], ...] = (
    ("r", _is_rank, f"a whole number from 1 to {limits.LORA_RANK:,}"),
    ("lora_alpha", _is_alpha, "a finite number"),
    ("rank_pattern", _object_of(_is_rank), f"an object of names and ranks from 1 to {limits.LORA_RANK:,}"),
    ("alpha_pattern", _object_of(_is_alpha), "an object of names and finite numbers"),
    ("use_dora use_rslora lora_bias ensure_weight_tying", _instance(bool), "true or false"),
    ("bias", ("none", "all", "lora_only").__contains__, '"none", "all" or "lora_only"'),
    ("base_model_name_or_path revision peft_version task_type", _instance(str), "a string"),
    (
        "target_modules exclude_modules layers_pattern",
        _either(_instance(str), _list_of(_instance(str))),
        "a string or a list",
    ),
    ("modules_to_save target_parameters", _list_of(_instance(str)), "a list of names"),
    ("layers_to_transform", _either(_is_layer, _list_of(_is_layer)), "a layer's number or a list of them"),
    ("token_indices trainable_token_indices", _either(_are_tokens, _object_of(_are_tokens)), "a list of token ids"),
    ("auto_mapping", _instance(dict), "an object"),
)
"""Rows of: the names of some settings, the validator for their values, and its description for error messages."""
_IGNORED_SETTINGS = """
    eva_config fan_in_fan_out inference_mode init_lora_weights init_weights loftq_config lora_dropout megatron_core
    merge_weights modules_to_tie peft_type qalora_group_size runtime_config target_modules_to_tie
"""
_KNOWN_SETTINGS = {*_IGNORED_SETTINGS.split(), *(name for names, _, _ in _SCHEMA for name in names.split())}
"""Any other setting that is turned on asks for a LoRA variant, perhaps from a later peft, and is refused."""
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class AdapterConfig(dict[str, Any]):
    """The fields of a folder's adapter_config.json. A `path` names a module, and a `key` names a parameter."""

    def __init__(self, folder: ModelFolder) -> None:
        if not folder.has(FILE):
            raise CommandError(f"{folder.name} has no {FILE}")
        super().__init__(folder.fields(FILE))
        self._validate(folder)
        self._ranks = _PatternTable(self.get("rank_pattern") or {}, self.get("r", 8))
        self._alphas = _PatternTable(self.get("alpha_pattern") or {}, self.get("lora_alpha", 8))
        self._listed = {setting: set(self.get(setting) or ()) for setting in _NAME_LISTS}
        self.trainable_tokens = self.get("trainable_token_indices") or self.get("token_indices") or []
        """A list of token ids, or a dict of such lists by the embedding's name."""

    def _validate(self, folder: ModelFolder) -> None:
        """Refuse adapters that are not a plain LoRA, and values of the wrong type."""
        name, advice = folder.name, "Use peft's merge_and_unload, if it has one for that."
        if "peft_type" not in self:
            raise CommandError(f"the {FILE} of {name} has no peft_type")
        if (kind := self["peft_type"]) not in ("LORA", "TRAINABLE_TOKENS"):
            raise CommandError(f"{name} has peft_type {kind!r}; only 'LORA' and 'TRAINABLE_TOKENS' merge. {advice}")
        for setting in sorted(self.keys() - _KNOWN_SETTINGS):
            if self[setting] and not setting.startswith(("_", "unsloth_")):
                raise CommandError(
                    f"{name} has {setting}, which cannot be merged. {advice} If it is no setting of peft's, remove it "
                    f"from {FILE}."
                )
        init = self.get("init_lora_weights", True)
        if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
            raise CommandError(
                f"{name} has init_lora_weights={init!r}, so it may belong to a changed base. Save it as a plain "
                "LoRA, with path_initial_model_for_weight_conversion, or use peft's merge_and_unload."
            )
        for settings, is_valid, expected in _SCHEMA:
            for setting in self.keys() & settings.split():
                is_unset = self[setting] is None and setting not in ("r", "lora_alpha")
                if not (is_unset or is_valid(self[setting])):
                    raise CommandError(
                        f"{folder.file(FILE)} has {self[setting]!r:.80} for {setting}, which must be {expected}"
                    )

    def rank(self, path: str) -> int:
        return int(self._ranks.value_for(path))

    def scaling(self, path: str) -> float:
        """The factor of `lora_B @ lora_A`."""
        rank = self.rank(path)
        return self._alphas.value_for(path) / (math.sqrt(rank) if self.get("use_rslora") else rank)

    def matches(self, setting: str, path: str) -> bool:
        """Whether a setting such as `target_parameters` names `path`. A string is a regex, and a list has suffixes."""
        if isinstance(pattern := self.get(setting), str):
            return bool(re.fullmatch(pattern, path))
        return any(path.split(".", dots)[-1] in self._listed[setting] for dots in range(path.count(".") + 1))

    def targets_module(self, path: str) -> bool:
        """Whether peft puts a LoRA on this module."""
        if not self.matches("target_modules", path) or self.matches("exclude_modules", path):
            return False
        is_named_in_full = isinstance(self.get("target_modules"), str) or path in self._listed["target_modules"]
        if is_named_in_full or (layers := self.get("layers_to_transform")) in (None, []):
            return True
        names = self.get("layers_pattern") or r"[^.]*"
        for name in [names] if isinstance(names, str) else names:
            # In a path with two numbers, such as an expert's, releases of peft differ on which is the layer's.
            if numbers := {int(each["number"]) for each in re.finditer(rf"\.{name}\.(?P<number>\d+)(?=\.)", path)}:
                return numbers <= set(layers if isinstance(layers, list) else [layers])
        return False

    def is_in_modules_to_save(self, key: str) -> bool:
        """Whether `modules_to_save` names a module that contains this parameter."""
        return any(self.matches("modules_to_save", key[: dot.start()]) for dot in re.finditer(r"\.", key))

    def may_be_trained_copy(self, key: str) -> bool:
        """Like `is_in_modules_to_save`, but as loose as peft is when it copies modules: `head` matches `lm_head`."""
        return any(f"{name}." in key for name in self._listed["modules_to_save"])

    def token_indices(self, path: str) -> list[int]:
        """The trained rows of the embedding at `path`."""
        if isinstance(self.trainable_tokens, dict):
            return next((indices for name, indices in self.trainable_tokens.items() if path.endswith(name)), [])
        return self.trainable_tokens

    def treats_stack_as_transposed(self, experts: object) -> bool:
        """Whether the peft that saved the adapter took this module's stacks for (experts, in, out).

        That is not always their true orientation: peft has twice changed how it reads `is_transposed`.
        """
        release = Version((self.get("peft_version") or "0").partition("@")[0]).release
        return release < (0, 19) or bool(getattr(experts, "is_transposed", False)) != (release == (0, 19, 0))


class _PatternTable:
    """peft's `rank_pattern` or `alpha_pattern`: the first regex that matches the end of a path gives its value.

    Some tools write a pattern for every module, and trying them all would take quadratic time. So literal patterns are
    indexed by their text, and only those that can match are tried.
    """

    def __init__(self, values: Mapping[str, float], default: float) -> None:
        self._values, self._default, self._patterns = values, default, list(values)
        self._non_literal: list[int] = []
        self._literal: dict[tuple[int, ...], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        """Positions in `_patterns`, by the lengths of the text's dotted parts and then by the text."""
        self._compiled = functools.cache(lambda pattern: re.compile(rf"(.*\.)?({pattern})$"))
        for position, pattern in enumerate(self._patterns):
            if match := _LITERAL_PATTERN.fullmatch(pattern):
                text = match[1].replace("\\", "")
                self._literal[tuple(map(len, text.split(".")))][text].append(position)
            else:
                self._non_literal.append(position)

    def value_for(self, path: str) -> float:
        found = [each for lengths, texts in self._literal.items() for each in texts.get(_suffix(path, lengths), ())]
        for position in sorted(found + self._non_literal):
            if self._compiled(pattern := self._patterns[position]).match(path):
                return self._values[pattern]
        return self._values.get(path, self._default)


def _suffix(path: str, lengths: tuple[int, ...]) -> str:
    """The end of `path`, cut into parts of these lengths with dots between. In a regex, a dot matches anything."""
    parts, stop = [], len(path)
    for length in reversed(lengths):
        parts.append(path[max(0, stop - length) : max(0, stop)])
        stop -= length + 1
    return ".".join(reversed(parts))
