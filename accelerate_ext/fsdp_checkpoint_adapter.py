"""An adapter goes into an FSDP checkpoint, and comes back from it.

accelerate hands peft the wrapped model on every rank, though peft knows neither FSDP1's names nor that only rank 0 may
have the tensors.
"""

import torch

from quantshard import core, ledger, saving
from quantshard.engines import fsdp1
from quantshard.patch import Hook, Patch, Proceed


def _get_state_dict(proceed: Proceed, model: torch.nn.Module, adapter_only: bool, sd_options: object = None) -> object:
    inner = saving.unwrapped(model)
    if not (adapter_only and saving.is_peft_model(inner)):
        return proceed()
    wrapper, is_full = fsdp1.wrapper_of(inner), getattr(sd_options, "full_state_dict", False)
    if wrapper is not None and getattr(wrapper._state_dict_config, "rank0_only", False):
        whole = proceed(adapter_only=False)
        if torch.distributed.get_rank() != 0:
            return {}
    elif wrapper is None and inner.active_peft_config.is_prompt_learning and not is_full:
        with saving.together():
            whole = saving.AdapterState(inner, [inner.active_adapter]).gather(keep=True)
    else:
        return proceed()
    with ledger.wrapping(model, "state_dict", lambda state_dict: whole), saving.plain_modules(inner, whole):
        return proceed()


def _set_state_dict(proceed: Proceed, model: torch.nn.Module, adapter_only: bool) -> object:
    """peft only translates the keys, on the inner model. The wrapper then loads them."""
    wrapper = fsdp1.wrapper_of(inner := saving.unwrapped(model))
    is_adapter = adapter_only and saving.is_peft_model(inner)
    if not is_adapter or wrapper is None or inner.active_peft_config.is_prompt_learning:
        return proceed()
    keys, translated = dict.fromkeys(_keys(wrapper), torch.empty(0)), {}
    with (
        ledger.wrapping(inner, "state_dict", lambda state_dict: keys),
        ledger.wrapping(inner, "load_state_dict", lambda load, tensors, **options: translated.update(tensors)),
        saving.plain_modules(inner, keys),
    ):
        proceed(model=inner)
    return wrapper.load_state_dict(translated, strict=False)


def _keys(wrapper: torch.nn.Module) -> list[str]:
    """Those of the state dict, without gathering it."""
    names = [name for name, _ in (*wrapper.named_parameters(), *wrapper.named_buffers())]
    for path, unit in wrapper.named_modules():
        if isinstance(unit, type(wrapper)) and unit._flat_param is not None:
            names += [f"{path}.{name}" for name in unit._flat_param._fqns]
    return [core.key_prefix(name).removesuffix(".") for name in names if not name.endswith("_flat_param")]


PATCH = Patch(
    module=__name__,
    symptom="Under FSDP1, resuming from a checkpoint silently leaves the adapter untrained",
    needs=("peft",),
    landed=("accelerate.utils.fsdp_utils:_plain_copy",),
    hooks=(
        fsdp1.REMEMBER_WRAPPER,
        Hook("accelerate.utils.fsdp_utils:_get_model_state_dict", _get_state_dict),
        Hook("accelerate.utils.fsdp_utils:_set_model_state_dict", _set_state_dict),
    ),
)
