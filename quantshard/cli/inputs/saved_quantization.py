"""Reads a checkpoint's quantization config, and refuses one that no format can decode."""

from typing import Any

from quantshard.cli.inputs import model_config
from quantshard.cli.inputs.model_folder import ModelFolder
from quantshard.errors import CommandError
from quantshard.formats import NotCoveredError, format_for, format_names

KEYS = ("quantization_config", "compression_config")


def settings_of(folder: ModelFolder, fields: dict[str, Any], way_out: str) -> dict[str, Any]:
    """The quantization config among the `fields` of config.json. It is empty for a 16-bit checkpoint.

    `way_out` is the advice that ends each refusal.
    """

    def refusal(reason: object) -> CommandError:
        return CommandError(f"{folder.name}: {str(reason).rstrip('.')}. {way_out}")

    found = (each.get(key) for each in model_config.holders(fields) for key in KEYS)
    settings: Any = next(filter(None, found), {})
    if not isinstance(settings, dict):
        raise refusal("its quantization_config is not a JSON object")
    quant_format, covered = format_for(settings), f"only {format_names()} can be decoded"
    if quant_format is None and folder.has(model_config.MODELOPT_FILE):
        raise refusal(f"its {model_config.MODELOPT_FILE} says that NVIDIA's ModelOpt quantized it, and {covered}")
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
