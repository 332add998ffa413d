"""`PeftModel.save_pretrained` gathers the tensors that it saves, or raises."""

import inspect
from typing import Any

from quantshard.engines.access import is_released
from quantshard.engines.fsdp1 import REMEMBER_WRAPPER, wrapper_of
from quantshard.patch import Hook, Original, Patch
from quantshard.saving import gather as saving
from quantshard.saving.adapter_state import AdapterState, holds_shards
from quantshard.saving.plain_modules import plain_modules


def _is_replicated(wrapper: Any) -> bool:
    return bool(wrapper.sharding_strategy.name == "NO_SHARD" and wrapper.training_state.name != "SUMMON_FULL_PARAMS")


def _save_pretrained(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    if not holds_shards(model):
        return original(model, *args, **kwargs)
    if kwargs.get("state_dict") is None and not any(map(is_released, model.parameters())):
        kwargs.pop("state_dict", None)  # Under FSDP, a rank that leaves it to rank 0 has an empty one instead.
        if (wrapper := wrapper_of(model)) is not None and _is_replicated(wrapper):
            kwargs["state_dict"] = wrapper.state_dict()
    if saving.leaves_it_to_rank0(kwargs):
        return None
    call = inspect.signature(original).bind(model, *args, **kwargs)
    call.apply_defaults()
    options, given = call.arguments, kwargs.get("state_dict")
    names = [name for name in options["selected_adapters"] or model.peft_config if name in model.peft_config]
    adapter = AdapterState(model, names, options["save_embedding_layers"])

    def save(state_dict: dict[str, Any]) -> None:
        with plain_modules(model, state_dict):
            original(model, *args, **{**kwargs, "state_dict": state_dict})

    if adapter.needs_all_ranks(given):
        saving.refuse_missing_state_dict(kwargs)
        with saving.together():
            writes = saving.elect_writer(options["save_directory"], options["is_main_process"])
            whole = adapter.gather(writes, given)
            if writes:
                save(whole)
    elif given is None:
        original(model, *args, **kwargs)
    elif options["is_main_process"]:
        adapter.refuse_empty_tensors(given)
        save(given)


PATCH = Patch(
    id="save_gathered_adapter",
    library="peft",
    symptom="Under ZeRO-3, an adapter is saved as tensors of shape [0]",
    links=("deepspeedai/DeepSpeed#3620", "huggingface/peft#2035"),
    landed="peft.peft_model:gather_state_dict",
    hooks=(
        REMEMBER_WRAPPER,
        Hook(
            "peft.peft_model:PeftModel.save_pretrained",
            _save_pretrained,
            ("save_directory", "selected_adapters", "save_embedding_layers", "is_main_process", "kwargs"),
        ),
    ),
)
