"""`PeftModel.save_pretrained` gathers the tensors that it saves, or raises."""

import inspect
from typing import Any

from quantshard.engines import access, fsdp1
from quantshard.patch import Hook, Original, Patch
from quantshard.saving import gather as saving
from quantshard.saving.adapter_state import AdapterState, holds_shards


def _save_pretrained(original: Original, model: Any, *args: object, **kwargs: object) -> None:
    if not holds_shards(model):
        return original(model, *args, **kwargs)
    if kwargs.get("state_dict") is None and not any(map(access.is_released, model.parameters())):
        kwargs.pop("state_dict", None)  # Under FSDP, a rank that leaves it to rank 0 has an empty one instead.
        wrapper = fsdp1.wrapper_of(model)
        if wrapper is not None and wrapper.sharding_strategy.name == "NO_SHARD" and not fsdp1.is_summoned(wrapper):
            kwargs["state_dict"] = wrapper.state_dict()
    if saving.leaves_it_to_rank0(kwargs):
        return None
    call = inspect.signature(original).bind(model, *args, **kwargs)
    call.apply_defaults()
    options = call.arguments
    names = [name for name in options["selected_adapters"] or model.peft_config if name in model.peft_config]
    AdapterState(model, names, options["save_embedding_layers"]).save(
        options["save_directory"],
        options["is_main_process"],
        kwargs,
        lambda state_dict: original(model, *args, **{**kwargs, "state_dict": state_dict}),
    )


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3, an adapter is saved as tensors of shape [0]",
    links=("deepspeedai/DeepSpeed#3620", "huggingface/peft#2035"),
    landed="peft.peft_model:gather_state_dict",
    hooks=(
        fsdp1.REMEMBER_WRAPPER,
        Hook(
            "peft.peft_model:PeftModel.save_pretrained",
            _save_pretrained,
            ("save_directory", "selected_adapters", "save_embedding_layers", "is_main_process", "kwargs"),
        ),
    ),
)
