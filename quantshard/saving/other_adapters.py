"""A linear-time stand-in for the function with which peft drops the other adapters' keys from a state dict.

peft's own compares every key with every adapted layer, so a save's time grows with the square of the model's depth.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from torch import nn

from quantshard import ledger
from quantshard.patch import Hook, Proceed

_PREFIXES = "peft.tuners.tuners_utils:_get_tuner_state_dict_key_prefixes"


def _filter(
    proceed: Proceed, state_dict: Mapping[str, object], unwanted_adapter_names: Collection[str], model: nn.Module
) -> dict[str, object]:
    from peft.tuners.tuners_utils import _get_tuner_state_dict_key_prefixes

    if not unwanted_adapter_names:
        return dict(state_dict)
    prefixes = _get_tuner_state_dict_key_prefixes(model)

    def is_unwanted(parts: list[str]) -> bool:
        """An adapter's name ends the key, or follows a prefix such as `...q_proj.lora_A`."""
        places = (at for at in range(1, len(parts)) if parts[at] in unwanted_adapter_names)
        return any(at == len(parts) - 1 or ".".join(parts[:at]) in prefixes for at in places)

    return {key: value for key, value in state_dict.items() if not is_unwanted(key.split("."))}


_HOOK = Hook("peft.utils.save_and_load:_filter_state_dict_for_adapter_name", _filter)


@contextmanager
def filtering_in_linear_time() -> Iterator[None]:
    try:
        ledger.locate(_PREFIXES)
        ledger.check(_HOOK)
        new = ledger.install([_HOOK])
    except ledger.TargetMovedError:  # Older releases select the keys in another way.
        new = []
    try:
        yield
    finally:
        ledger.uninstall(new)
