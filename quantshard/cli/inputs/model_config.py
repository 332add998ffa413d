"""Reads a model's config.json, and refuses one that is unsafe to build or in a format that cannot be decoded."""

import re
from typing import Any

from quantshard.architectures import builtin_fields
from quantshard.checkpoint import is_one_byte
from quantshard.cli import limits
from quantshard.cli.inputs import checkpoint_files, model_code
from quantshard.cli.inputs.empty_model import known_class
from quantshard.cli.inputs.model_folder import ModelFolder, objects_in
from quantshard.errors import CommandError, one_line
from quantshard.formats import MODELOPT_FILE, NotCoveredError, completed, format_for, format_names

FILES = ("config.json", MODELOPT_FILE)
QUANTIZATION_KEYS = ("quantization_config", "compression_config")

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
        if not has_own_code and (changes := builtin_fields(fields, transformers.CONFIG_MAPPING)):
            as_read = transformers.PretrainedConfig.get_config_dict(folder.path)[0] | changes
            return transformers.CONFIG_MAPPING[as_read["model_type"]].from_dict(as_read)
        if not (has_own_code or fields.get("model_type") in transformers.CONFIG_MAPPING) and (
            known := known_class(fields.get("architectures"))
        ):
            return known.config_class.from_pretrained(folder.path)
        return transformers.AutoConfig.from_pretrained(str(folder.path), trust_remote_code=trust_remote_code)
    except Exception as error:
        raise CommandError(f"cannot read the config of {folder.name}: {one_line(error)}") from error


def holders(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """The parts of a config that may hold the language model's settings: the top level, then any text config."""
    nested = (fields.get(name) for name in ("text_config", "llm_config", "language_config"))
    return [fields, *(each for each in nested if each and isinstance(each, dict))]


def _modelopt_settings(folder: ModelFolder) -> dict[str, Any]:
    """The fields of ModelOpt's file, unless the folder is seen to be a 16-bit copy that has kept it."""
    settings = folder.fields(MODELOPT_FILE)
    tensors = checkpoint_files.headers_in(folder) if settings and not folder.is_on_hub else {}
    return {} if tensors and not any(map(is_one_byte, tensors.values())) else settings


def quantization_config(folder: ModelFolder, fields: dict[str, Any], way_out: str) -> dict[str, Any]:
    """The quantization config among the `fields` of config.json, or else in ModelOpt's file. Empty if there is none.

    One that no format can decode is refused, with the advice `way_out`.
    """

    def refusal(reason: object) -> CommandError:
        return CommandError(f"{folder.name}: {str(reason).rstrip('.')}. {way_out}")

    found = (each.get(key) for each in holders(fields) for key in QUANTIZATION_KEYS)
    settings: Any = next(filter(None, found), None) or _modelopt_settings(folder)
    if not isinstance(settings, dict):
        raise refusal("its quantization_config is not a JSON object")
    if not settings:
        return {}
    try:
        if (quant_format := format_for(settings := completed(settings, fields))) is None:
            method = settings.get("quant_method") or "a format that its config does not name"
            raise ValueError(f"it is in {method}, and only {format_names()} can be decoded")
        quant_format.check(settings)
    except NotCoveredError as error:
        raise refusal(f"{error} cannot be decoded") from error
    except ValueError as error:
        raise refusal(error) from error
    except (TypeError, AttributeError) as error:
        raise refusal(f"its quantization_config has a value of the wrong type ({error})") from error
    return settings
