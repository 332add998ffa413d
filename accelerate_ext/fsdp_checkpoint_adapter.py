"""An adapter goes into an FSDP checkpoint, and comes back from it.

accelerate hands peft the wrapped model on every rank, though peft knows neither FSDP1's names nor that only rank 0 may
have the tensors.
"""

import torch
import torch.distributed as dist

from quantshard import core, ledger
from quantshard.engines import fsdp1
from quantshard.patch import Hook, Original, Patch
from quantshard.saving import gather as saving
from quantshard.saving.adapter_state import AdapterState, is_peft_model, unwrapped
from quantshard.saving.plain_modules import plain_modules


def _get_state_dict(
    original: Original, wrapped: torch.nn.Module, adapter_only: bool = False, **kwargs: object
) -> object:
    model = unwrapped(wrapped)
    if not (adapter_only and is_peft_model(model)):
        return original(wrapped, adapter_only, **kwargs)
    wrapper, is_full = fsdp1.wrapper_of(model), getattr(kwargs.get("sd_options"), "full_state_dict", False)
    if wrapper is not None and getattr(wrapper._state_dict_config, "rank0_only", False):
        whole = original(wrapped, False, **kwargs)
        if dist.get_rank() != 0:
            return {}
    elif wrapper is None and model.active_peft_config.is_prompt_learning and not is_full:
        with saving.together():
            whole = AdapterState(model, [model.active_adapter]).gather(keep=True)
    else:
        return original(wrapped, True, **kwargs)
    with ledger.wrapping(wrapped, "state_dict", lambda state_dict: whole), plain_modules(model, whole):
        return original(wrapped, True, **kwargs)


def _set_state_dict(
    original: Original, wrapped: torch.nn.Module, saved: object, adapter_only: bool = False, **kwargs: object
) -> object:
    """peft only translates the keys, on the inner model. The wrapper then loads them."""
    model = unwrapped(wrapped)
    wrapper = fsdp1.wrapper_of(model)
    if not (adapter_only and is_peft_model(model)) or wrapper is None or model.active_peft_config.is_prompt_learning:
        return original(wrapped, saved, adapter_only, **kwargs)
    keys, translated = dict.fromkeys(_keys(wrapper), torch.empty(0)), {}
    with (
        ledger.wrapping(model, "state_dict", lambda state_dict: keys),
        ledger.wrapping(model, "load_state_dict", lambda load, tensors, **options: translated.update(tensors)),
        plain_modules(model, keys),
    ):
        original(model, saved, True, **kwargs)
    return wrapper.load_state_dict(translated, strict=False)


def _keys(wrapper: torch.nn.Module) -> list[str]:
    """Those of the state dict, without gathering it."""
    names = [name for name, _ in (*wrapper.named_parameters(), *wrapper.named_buffers())]
    for path, unit in wrapper.named_modules():
        if isinstance(unit, type(wrapper)) and unit._flat_param is not None:
            names += [f"{path}.{name}" for name in unit._flat_param._fqns]
    return [core.key_prefix(name).removesuffix(".") for name in names if not name.endswith("_flat_param")]


_UTILITIES = "accelerate.utils.fsdp_utils"

PATCH = Patch(
    module=__name__,
    symptom="Under FSDP1, resuming from a checkpoint silently leaves the adapter untrained",
    needs=("peft",),
    hooks=(
        fsdp1.REMEMBER_WRAPPER,
        Hook(f"{_UTILITIES}:_get_model_state_dict", _get_state_dict, ("model", "adapter_only")),
        Hook(f"{_UTILITIES}:_set_model_state_dict", _set_state_dict, ("model", "state_dict", "adapter_only")),
    ),
)
