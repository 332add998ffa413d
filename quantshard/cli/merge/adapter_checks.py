"""Refuses an adapter that is damaged: one that lacks tensors which its config promises, or has impossible values."""

from collections.abc import Iterable, Iterator

from torch import nn

from quantshard.cli.merge import adapter_tensors, dequantize, lazy
from quantshard.cli.merge.trained_model import TrainedModel
from quantshard.errors import CommandError


def first_if_complete(candidates: Iterator[TrainedModel], base_keys: Iterable[str]) -> TrainedModel:
    """The first of the `candidates`, provided that the adapter is complete for at least one of them.

    An adapter that was trained on a part of the base, such as its text model, has nothing for the other parts.
    """
    first = next(candidates)
    missing = next(_missing_tensors(first, base_keys), None)
    if missing and all(any(_missing_tensors(other, base_keys)) for other in candidates):
        raise CommandError(f"the adapter has no {missing}")
    return first


def _missing_tensors(trained: TrainedModel, base_keys: Iterable[str]) -> Iterator[str]:
    """Describe what the adapter should have for this model but lacks, as when a save was cut short."""
    key_map, updates, config = trained.key_map, trained.updates, trained.adapter_config
    parameters = {key: tensor for key, tensor in key_map.empty.items() if isinstance(tensor, nn.Parameter)}
    saved_ids = {id(key_map.empty[key]) for key in trained.saved}  # A tied weight is saved under only one key.
    unsaved = [key for key, parameter in parameters.items() if id(parameter) not in saved_ids]
    copies = set(filter(config.is_in_modules_to_save, parameters))
    yield from (f"{key}, though that is in its modules_to_save" for key in unsaved if key in copies)
    if config.trainable_tokens and not updates.tokens:
        yield "trainable_tokens_delta, though its config names trainable tokens"
    if config["peft_type"] != "LORA":
        return

    def is_targeted(key: str) -> bool:
        path, _, name = key.rpartition(".")
        return path in key_map.modules and (  # peft sees a shared module only under its first path.
            config.matches("target_parameters", key) or (name == "weight" and config.targets_module(path))
        )

    unchanged = {key for key, parameter in parameters.items() if parameter.ndim > 1} - {*updates.by_key, *copies}
    experts = [key for key in base_keys if updates.lacks_expert(key) and config.targets_module(key.rpartition(".")[0])]
    if absent := [*filter(is_targeted, unchanged), *experts]:
        more = f" (and {len(absent) - 1} more)" if absent[1:] else ""
        yield (
            f"LoRA for {min(absent)}{more}, which its config targets. Is this its base, and was it saved whole? If "
            "it was trained without those layers, add them to exclude_modules in its adapter_config.json."
        )

    for key in (key for key in parameters if key.endswith(".bias")):
        has_lora = f"{key.removesuffix('bias')}weight" in updates.by_key
        if config.get("lora_bias") and has_lora and key not in updates.by_key:
            yield f"lora_B.bias for {key}, though its config has lora_bias"
        is_trained = config.get("bias") == "all" or (config.get("bias") == "lora_only" and has_lora)
        if is_trained and id(parameters[key]) not in saved_ids:
            yield f"{key}, though its config has bias={config['bias']!r}. If no bias was trained, set 'none'."


def check_values(trained: TrainedModel, tensors: adapter_tensors.Tensors) -> None:
    """Refuse quantized, NaN and infinite values. This reads all of the adapter, so that a merge does not fail late."""
    # A saved module's buffers are exempt: they may be counters, or bounds that are infinite.
    buffers = {
        id(each) for key, each in trained.saved.items() if not isinstance(trained.key_map.empty[key], nn.Parameter)
    }
    for key, tensor in ((key, each) for key, each in tensors.items() if id(each) not in buffers):
        if dequantize.has_quantized_dtype(tensor):
            raise CommandError(
                f"the adapter's {key} is {tensor.dtype}, so it is quantized. Save the adapter without that layer."
            )
        if not all(lazy.is_finite(read()) for _, read in lazy.flat_blocks(tensor)):
            raise CommandError(
                f"the adapter's {key} has NaN or infinite values, so its training diverged. Use an earlier checkpoint."
            )
