"""Whether vLLM can serve an adapter beside its base. It silently ignores some parts, so those are found here."""

import re
from collections import defaultdict
from typing import Any

from quantshard.lora.linears import setting_that_rewrites_weights
from quantshard.nn import key_prefix
from quantshard.saving import base_record

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values of vLLM's `max_lora_rank`."""
_NOT_SERVED = ("modules_to_save", "trainable_token_indices", "layer_replication", "lora_bias")


def lora_layers(model: Any) -> dict[str, Any]:
    """The layers that have an active adapter, by their paths in the base model, each with a final dot."""
    from peft.tuners.lora import LoraLayer

    return {
        key_prefix(path): layer
        for path, layer in model.get_base_model().named_modules()
        if isinstance(layer, LoraLayer) and layer.r.keys() & set(model.active_adapters)
    }


def rank_of(model: Any) -> int:
    """The adapter's highest rank."""
    return max(layer.r[model.active_adapters[0]] for layer in lora_layers(model).values())


def has_experts(model: Any) -> bool:
    return any(getattr(layer, "num_experts", 1) > 1 for layer in lora_layers(model).values())


def trained_besides(model: Any) -> list[str]:
    """The base's own parameters that the script has unfrozen, which peft does not save."""
    saves_biases = any(model.peft_config[name].bias != "none" for name in model.active_adapters)
    saved = re.compile(r"lora_|modules_to_save\.|trainable_tokens_" + (r"|bias$" if saves_biases else ""))
    parameters = model.get_base_model().named_parameters()
    return [key for key, each in parameters if each.requires_grad and not saved.search(key)]


def unsupported_reason(model: Any) -> str | None:
    """Why vLLM cannot take the active adapter of this peft model as it is. None if it can."""
    if len(model.active_adapters) > 1:
        return "several adapters are active"
    config, layers, base = model.peft_config[model.active_adapters[0]], lora_layers(model), model.get_base_model()
    if setting := next((name for name in _NOT_SERVED if getattr(config, name, None)), None):
        return f"vLLM serves no adapter with {setting}"
    if config.bias != "none" or setting_that_rewrites_weights(config) or trained_besides(model):
        return "the training changes the base's own tensors"
    if any(layer.lora_variant for layer in layers.values()):
        return "vLLM serves no DoRA or other variant"
    if rank_of(model) > RANKS[-1]:
        return f"vLLM serves no rank above {RANKS[-1]}"
    in_decoder = set(base.get_decoder().modules()) - {base.get_input_embeddings(), base.get_output_embeddings()}
    stored = set(map(_without_numbers, base_record.sampled_keys(base)))
    stacks = defaultdict[str, list[Any]](list)
    for path, layer in layers.items():
        path = path.replace(".base_layer", "")
        if layer not in in_decoder:
            return f"vLLM ignores an adapter on {path[:-1]}, which is outside the language model's layers"
        if not any(key.startswith(_without_numbers(path)) for key in stored):
            return f"vLLM may know {path[:-1]} by another name, as the checkpoint does"
        if getattr(layer, "num_experts", 1) > 1:
            stacks[path].append(layer)
    if not all(path.endswith(".experts.") and _is_gated_pair(pair) for path, pair in stacks.items()):
        return "vLLM takes an adapter on experts only on both gate_up_proj and down_proj"
    return None


def _without_numbers(key: str) -> str:
    return re.sub(r"\d+", "", key)


def _is_gated_pair(wrappers: list[Any]) -> bool:
    """Whether these wrappers, the outer one first, have the names and the orientation that vLLM assumes."""
    if [each.parameter_name for each in wrappers] != ["down_proj", "gate_up_proj"]:
        return False
    down, gate_up = wrappers
    return (gate_up.in_features, gate_up.out_features) == (down.out_features, 2 * down.in_features)
