"""Looks for what an adapter's config promises and its tensors lack, as when it is for a smaller base."""

import re

from torch import nn

from quantshard.errors import CommandError
from quantshard.merging import warn
from quantshard.merging.adapter_config import AdapterConfig
from quantshard.merging.target import Adapted


def check(model: Adapted, config: AdapterConfig) -> None:
    """peft also fails on the first two, and warns of the third."""
    parameters = {key: each for key, each in model.names.empty.items() if isinstance(each, nn.Parameter)}
    saved = {id(model.names.empty[key]) for key in model.saved}
    copies = [
        key for key in parameters if any(f".{name}." in f".{key}" for name in config.get("modules_to_save") or ())
    ]
    for key in (key for key in copies if id(parameters[key]) not in saved):
        raise CommandError(f"the adapter has no {key}, though that is in its modules_to_save")
    if (config.get("trainable_token_indices") or config.get("token_indices")) and not model.edits.tokens:
        raise CommandError("the adapter has no trainable_tokens_delta, though its config names trainable tokens")
    if not (config.get("layers_to_transform") is None and config.get("peft_type") == "LORA"):
        return
    untouched = {key for key, each in parameters.items() if each.ndim > 1} - {*model.edits.by_key, *copies}
    if absent := sorted(key for key in untouched if config.targets_parameter(key) or _is_targeted(config, key)):
        more = f" (and {len(absent) - 1} more)" if absent[1:] else ""
        warn(f"the adapter has no LoRA for {absent[0]}{more}, which its config targets. Is this its base?")


def _is_targeted(config: AdapterConfig, key: str) -> bool:
    path = key.removesuffix(".weight")

    def is_in(names: str | list[str] | None) -> bool:
        if isinstance(names, str):
            return bool(re.fullmatch(names, path))
        return any(f".{path}".endswith(f".{name}") for name in names or ())

    return path != key and is_in(config.get("target_modules")) and not is_in(config.get("exclude_modules"))
