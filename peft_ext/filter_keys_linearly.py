"""peft drops the other adapters' keys from a state dict in linear time.

It compares every key with every adapted layer, so a save's time grows with the square of the model's depth.
"""

from collections.abc import Collection, Mapping

from torch import nn

from quantshard.patching import Hook, Patch, Proceed


def _filter(
    proceed: Proceed, state_dict: Mapping[str, object], unwanted_adapter_names: Collection[str], model: nn.Module
) -> dict[str, object]:
    from peft.tuners.tuners_utils import _get_tuner_state_dict_key_prefixes

    if not unwanted_adapter_names:
        return dict(state_dict)
    prefixes = _get_tuner_state_dict_key_prefixes(model)

    def is_unwanted(parts: list[str]) -> bool:
        """Whether a key has an unwanted adapter's name at its end, or after a prefix such as `...q_proj.lora_A`."""
        places = (at for at in range(1, len(parts)) if parts[at] in unwanted_adapter_names)
        return any(at == len(parts) - 1 or ".".join(parts[:at]) in prefixes for at in places)

    return {key: value for key, value in state_dict.items() if not is_unwanted(key.split("."))}


PATCH = Patch(
    module=__name__,
    symptom="The time to save an adapter grows with the square of its tensors",
    fixed_in="peft<0.22",
    uses=("peft.tuners.tuners_utils:_get_tuner_state_dict_key_prefixes",),
    landed=("peft.utils.save_and_load:_belongs_to_adapters",),
    hooks=(Hook("peft.utils.save_and_load:_filter_state_dict_for_adapter_name", _filter),),
)
