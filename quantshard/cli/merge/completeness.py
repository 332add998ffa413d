"""Looks for what an adapter's config promises and its tensors lack, as when a save was cut short."""

from collections.abc import Iterable, Iterator

from torch import nn

from quantshard.cli.merge.adapter_config import AdapterConfig
from quantshard.cli.merge.target import Adapted
from quantshard.errors import CommandError


def first_complete(models: Iterator[Adapted], config: AdapterConfig, base_keys: Iterable[str]) -> Adapted:
    """The first of `models`, provided that the adapter is complete for one of them.

    An adapter that was trained on a part of the base, such as its text model, has nothing for the other parts.
    """
    first = next(models)
    gap = next(_gaps(first, config, base_keys), None)
    if gap and all(any(_gaps(other, config, base_keys)) for other in models):
        raise CommandError(f"the adapter has no {gap}")
    return first


def _gaps(model: Adapted, config: AdapterConfig, base_keys: Iterable[str]) -> Iterator[str]:
    empty, edits = model.names.empty, model.edits
    parameters = {key: each for key, each in empty.items() if isinstance(each, nn.Parameter)}
    saved = {id(empty[key]) for key in model.saved}
    unsaved = [key for key, each in parameters.items() if id(each) not in saved]
    copies = set(filter(config.lists_module_of, parameters))
    yield from (f"{key}, though that is in its modules_to_save" for key in unsaved if key in copies)
    if (config.get("trainable_token_indices") or config.get("token_indices")) and not edits.tokens:
        yield "trainable_tokens_delta, though its config names trainable tokens"
    if config.get("peft_type") != "LORA":
        return

    untouched = {key for key, each in parameters.items() if each.ndim > 1} - {*edits.by_key, *copies}
    absent = [key for key in untouched if _is_targeted(model, config, key)]
    absent += [key for key in base_keys if edits.lacks_expert(key) and config.targets_module(key.rpartition(".")[0])]
    if absent:
        more = f" (and {len(absent) - 1} more)" if absent[1:] else ""
        yield (
            f"LoRA for {min(absent)}{more}, which its config targets. Is this its base, and was it saved whole? If "
            "it was trained without those layers, add them to exclude_modules in its adapter_config.json."
        )

    for key in (key for key in parameters if key.endswith(".bias")):
        has_lora = f"{key.removesuffix('bias')}weight" in edits.by_key
        if config.get("lora_bias") and has_lora and key not in edits.by_key:
            yield f"lora_B.bias for {key}, though its config has lora_bias"
        is_trained = config.get("bias") == "all" or (config.get("bias") == "lora_only" and has_lora)
        if is_trained and id(parameters[key]) not in saved:
            yield f"{key}, though its config has bias={config.get('bias')!r}. If no bias was trained, set 'none'."


def _is_targeted(model: Adapted, config: AdapterConfig, key: str) -> bool:
    path, _, name = key.rpartition(".")
    if path not in model.names.modules:  # A second name of a shared module. peft sees only the first.
        return False
    return config.targets_parameter(key) or (name == "weight" and config.targets_module(path))
