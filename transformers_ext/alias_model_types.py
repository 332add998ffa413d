"""A checkpoint that gives one of transformers' architectures a `model_type` of its own loads as that architecture.

Kimi-K2 is DeepSeek-V3 under the type `kimi_k2`. The Auto classes refuse it, or ask to run its code. Loaded by class
name, it misses the conversions that go with the type, so its experts keep their random values. A flat
Step-3.7 config likewise gets its `text_config`, for which transformers would take the defaults.
"""

from contextvars import ContextVar
from typing import Any

from quantshard.architectures import builtin_fields
from quantshard.patching import Hook, Patch, Proceed, scope

_is_for_tokenizer = ContextVar("quantshard_is_for_tokenizer", default=False)


def _get_config_dict(proceed: Proceed, cls: type) -> tuple[dict[str, Any], dict[str, Any]]:
    from transformers import CONFIG_MAPPING

    fields, options = proceed()
    is_left_alone = _is_for_tokenizer.get() or not cls.__module__.startswith("transformers.")  # The model's own code.
    if fields and not is_left_alone:
        fields.update(builtin_fields(fields, CONFIG_MAPPING))
    return fields, options


def _load_tokenizer(proceed: Proceed) -> object:
    """The tokenizer is the checkpoint's own, and must not be taken for that of the architecture."""
    with scope.setting(_is_for_tokenizer, True):
        return proceed()


PATCH = Patch(
    module=__name__,
    symptom="Kimi-K2 is refused by the Auto classes, and gets random experts when it is loaded by class name",
    needs=("transformers>=5",),
    proposed_to="transformers",
    hooks=(
        Hook("transformers.configuration_utils:PreTrainedConfig.get_config_dict", _get_config_dict),
        Hook("transformers.models.auto.tokenization_auto:AutoTokenizer.from_pretrained", _load_tokenizer),
    ),
)
