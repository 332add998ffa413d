"""Reads a model's config.json. Refuses absurd sizes, and fields that make transformers read from elsewhere."""

import re
from typing import Any

from quantshard.cli import limits
from quantshard.cli.inputs import model_code
from quantshard.cli.inputs.empty_model import known_class, one_line
from quantshard.cli.inputs.json_file import objects_in
from quantshard.cli.inputs.model_folder import ModelFolder
from quantshard.errors import CommandError

MODELOPT_FILE = "hf_quant_config.json"
FILES = ("config.json", MODELOPT_FILE)

_LIMITS = (
    (re.compile(r"(^|_)(n_layer|layers|depths?|blocks)$"), limits.LAYERS),
    (re.compile(r"(^|_)(experts|heads?)$"), limits.EXPERTS_OR_HEADS),
    (re.compile(r"^num_labels$"), limits.LABELS),
    (re.compile(r"^(num|n|d)_|(size|dim|embeddings|rank)$"), limits.DIMENSION),
)


def read_fields(folder: ModelFolder) -> dict[str, Any]:
    """The checked fields of the folder's config.json."""
    if not folder.has("config.json"):
        raise CommandError(f"{folder.name} has no config.json")
    config = folder.fields("config.json")
    for fields in objects_in(config | {"label2id": None}):  # A label may be called "depth".
        for key, value in fields.items():
            _check_size(folder, key, value)
            if _leads_elsewhere(fields, key):
                raise CommandError(
                    f"the config of {folder.name} has {key}={value!r}, which makes transformers read other files "
                    "or repositories. Use a copy whose config.json describes the model by itself."
                )
    return config


def _check_size(folder: ModelFolder, key: str, value: Any) -> None:
    for number in value if isinstance(value, list) else [value]:
        if isinstance(number, int | float) and number > limits.LAYERS:
            limit = next((most for pattern, most in _LIMITS if pattern.search(key)), number)
            if number > limit:
                raise CommandError(f"the config of {folder.name} has {number:,} for {key}; the limit is {limit:,}")


def _leads_elsewhere(fields: dict[str, Any], key: str) -> bool:
    """Whether this field names another file or repository: a kernel, a timm architecture, a backbone or a config."""
    takes_path = key.endswith("_implementation") or key == "architecture"
    takes_path |= key == "backbone" and not fields.get("backbone_config")
    return key == "configuration_files" or (takes_path and isinstance(fields[key], str) and "/" in fields[key])


def load(folder: ModelFolder, fields: dict[str, Any], trust_remote_code: bool) -> Any:
    """transformers' config object, for the `fields` that `read_fields` gave."""
    import transformers

    if has_own_code := trust_remote_code and "auto_map" in fields:
        classes = list(model_code.named_classes(fields))
        for each in (each for each in classes if "--" in each):
            raise CommandError(
                f"the config of {folder.name} takes its code from another repository, as {each!r}. Copy that "
                "code into the model's folder, and remove the part up to `--` from the names in auto_map."
            )
        model_code.files_of(folder, classes)  # Fetches and checks what transformers is about to import.
    transformers.logging.set_verbosity_error()
    try:
        if not (has_own_code or fields.get("model_type") in transformers.CONFIG_MAPPING) and (
            known := known_class(fields.get("architectures"))
        ):
            # Kimi-K2 has a type of its own, and DeepSeek-V3's class.
            return known.config_class.from_pretrained(folder.path)
        return transformers.AutoConfig.from_pretrained(str(folder.path), trust_remote_code=trust_remote_code)
    except Exception as error:
        raise CommandError(f"cannot read the config of {folder.name}: {one_line(error)}") from error


def holders(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """The parts of a config that may hold the language model's settings: the top level, then any text config."""
    nested = (fields.get(name) for name in ("text_config", "llm_config", "language_config"))
    return [fields, *(each for each in nested if each and isinstance(each, dict))]
