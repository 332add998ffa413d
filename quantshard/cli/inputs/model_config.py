"""Reads a model's config.json, and refuses one that is unsafe to build or in a format that cannot be decoded."""

import re
from typing import Any

from quantshard.cli import limits
from quantshard.cli.inputs import model_code
from quantshard.cli.inputs.empty_model import known_class
from quantshard.cli.inputs.model_folder import ModelFolder, objects_in
from quantshard.errors import CommandError, one_line
from quantshard.formats import NotCoveredError, format_for, format_names

MODELOPT_FILE = "hf_quant_config.json"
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


def quantization_config(folder: ModelFolder, fields: dict[str, Any], way_out: str) -> dict[str, Any]:
    """The quantization config among the `fields` of config.json. It is empty for a 16-bit checkpoint.

    One that no format can decode is refused, with the advice `way_out`.
    """

    def refusal(reason: object) -> CommandError:
        return CommandError(f"{folder.name}: {str(reason).rstrip('.')}. {way_out}")

    found = (each.get(key) for each in holders(fields) for key in QUANTIZATION_KEYS)
    settings: Any = next(filter(None, found), {})
    if not isinstance(settings, dict):
        raise refusal("its quantization_config is not a JSON object")
    quant_format, covered = format_for(settings), f"only {format_names()} can be decoded"
    if quant_format is None and folder.has(MODELOPT_FILE):
        raise refusal(f"its {MODELOPT_FILE} says that NVIDIA's ModelOpt quantized it, and {covered}")
    if not settings:
        return {}
    if quant_format is None:
        method = settings.get("quant_method") or "a format that its config does not name"
        raise refusal(f"it is in {method}, and {covered}")
    if fields.get("expert_dtype") == "fp4":  # DeepSeek-V4's quantization config speaks only of its other layers.
        raise refusal(f"its experts are in FP4 beside layers in {quant_format.name}, which cannot be decoded")
    try:
        quant_format.check(settings)
    except NotCoveredError as error:
        raise refusal(f"{error} cannot be decoded") from error
    except ValueError as error:
        raise refusal(error) from error
    except (TypeError, AttributeError) as error:
        raise refusal(f"its quantization_config has a value of the wrong type ({error})") from error
    return settings
