"""Reads adapter_config.json. It refuses values of the wrong type, and adapters that are not a plain LoRA."""

from collections.abc import Callable
from typing import Any

from quantshard.cli import limits
from quantshard.cli.inputs.model_folder import ModelFolder
from quantshard.errors import CommandError

FILE = "adapter_config.json"

Test = Callable[[Any], bool]


def _whole(least: int, most: int) -> Test:
    return lambda value: type(value) in (int, float) and least <= value <= most and value % 1 == 0


def _list_of(test: Test) -> Test:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _object_of(test: Test) -> Test:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


def _either(*tests: Test) -> Test:
    return lambda value: any(test(value) for test in tests)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= limits.DIMENSION  # NaN fails too.


_is_rank, _is_layer = _whole(1, limits.LORA_RANK), _whole(0, limits.LAYERS)
_are_tokens = _list_of(lambda value: type(value) is int and 0 <= value <= limits.DIMENSION)
_TYPES: tuple[tuple[str, Test, str], ...] = (
    ("r", _is_rank, f"a whole number from 1 to {limits.LORA_RANK:,}"),
    ("lora_alpha", _is_alpha, "a finite number"),
    ("rank_pattern", _object_of(_is_rank), f"an object of names and ranks from 1 to {limits.LORA_RANK:,}"),
    ("alpha_pattern", _object_of(_is_alpha), "an object of names and finite numbers"),
    ("use_dora use_rslora lora_bias ensure_weight_tying", lambda value: isinstance(value, bool), "true or false"),
    ("bias", ("none", "all", "lora_only").__contains__, '"none", "all" or "lora_only"'),
    ("base_model_name_or_path revision peft_version task_type", _is_text, "a string"),
    ("target_modules exclude_modules layers_pattern", _either(_is_text, _list_of(_is_text)), "a string or a list"),
    ("modules_to_save target_parameters", _list_of(_is_text), "a list of names"),
    ("layers_to_transform", _either(_is_layer, _list_of(_is_layer)), "a layer's number or a list of them"),
    ("token_indices trainable_token_indices", _either(_are_tokens, _object_of(_are_tokens)), "a list of token ids"),
    ("auto_mapping", lambda value: isinstance(value, dict), "an object"),
)
"""Each entry has settings, the test for their values, and how a message describes those."""
_WITHOUT_EFFECT = """
    eva_config fan_in_fan_out inference_mode init_lora_weights init_weights loftq_config lora_dropout megatron_core
    merge_weights modules_to_tie peft_type qalora_group_size runtime_config target_modules_to_tie
"""
_UNDERSTOOD = {*_WITHOUT_EFFECT.split(), *(name for names, _, _ in _TYPES for name in names.split())}
"""Any other setting that is on names a variant, perhaps of a later peft."""
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_WAY_OUT = "Use peft's merge_and_unload, if it has one for that."


def read(folder: ModelFolder) -> dict[str, Any]:
    if not folder.has(FILE):
        raise CommandError(f"{folder.name} has no {FILE}")
    _refuse_variants(folder.name, fields := folder.fields(FILE))
    for names, test, wanted in _TYPES:
        for name in fields.keys() & names.split():
            is_unset = fields[name] is None and name not in ("r", "lora_alpha")
            if not (is_unset or test(fields[name])):
                raise CommandError(f"{folder.file(FILE)} has {fields[name]!r:.80} for {name}, which must be {wanted}")
    return fields


def _refuse_variants(name: str, fields: dict[str, Any]) -> None:
    if "peft_type" not in fields:
        raise CommandError(f"the {FILE} of {name} has no peft_type")
    if (kind := fields["peft_type"]) not in ("LORA", "TRAINABLE_TOKENS"):
        raise CommandError(f"{name} has peft_type {kind!r}; only 'LORA' and 'TRAINABLE_TOKENS' merge. {_WAY_OUT}")
    for setting in sorted(fields.keys() - _UNDERSTOOD):
        if fields[setting] and not setting.startswith(("_", "unsloth_")):
            raise CommandError(
                f"{name} has {setting}, which cannot be merged. {_WAY_OUT} If it is no setting of peft's, remove it "
                f"from {FILE}."
            )
    start = fields.get("init_lora_weights", True)
    if (start.lower() if isinstance(start, str) else start) not in _KEEP_THE_BASE:
        raise CommandError(
            f"{name} has init_lora_weights={start!r}, so it may belong to a changed base. Save it as a plain "
            "LoRA, with path_initial_model_for_weight_conversion, or use peft's merge_and_unload."
        )
