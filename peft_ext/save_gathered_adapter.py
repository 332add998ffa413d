"""`PeftModel.save_pretrained` gathers the tensors that it saves, or raises."""

import inspect
import warnings
from typing import Any

from quantshard.patch import Hook, Original, Patch
from quantshard.sharding import saving
from quantshard.sharding.access import is_released, read_whole


def _save_pretrained(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    if not any(map(is_released, model.parameters())):
        return original(model, *args, **kwargs)
    if saving.leaves_it_to_rank0(kwargs):
        return None
    call = inspect.signature(original).bind(model, *args, **kwargs)
    call.apply_defaults()
    given = kwargs.get("state_dict")
    tensors = model.state_dict(keep_vars=True) if given is None else given
    saved = _saved_tensors(model, tensors, call.arguments)
    if given is not None and call.arguments["is_main_process"]:
        saving.refuse_empty_tensors(saved, model)
    released = {id(tensor): tensor for tensor in saved.values() if is_released(tensor)}
    if given is not None or not released:
        return original(model, *args, **kwargs)

    saving.refuse_missing_state_dict(kwargs)
    writes = saving.elect_writer(call.arguments["save_directory"], call.arguments["is_main_process"])
    try:
        whole = {key: read_whole(tensor).cpu() for key, tensor in released.items()}
        if writes:
            call.arguments["kwargs"]["state_dict"] = {key: whole.get(id(t), t).data for key, t in tensors.items()}
            original(*call.args, **call.kwargs)
    finally:
        saving.wait_for_writer()


def _saved_tensors(model: Any, tensors: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Let peft pick, since what it saves depends on the method and on whether the embeddings changed."""
    from peft import get_peft_model_state_dict

    saved = {}
    with warnings.catch_warnings():  # The real save repeats them.
        warnings.simplefilter("ignore")
        for name in arguments["selected_adapters"] or model.peft_config:
            if name in model.peft_config:
                picked = get_peft_model_state_dict(
                    model, dict(tensors), name, save_embedding_layers=arguments["save_embedding_layers"]
                )
                saved.update({f"{key} of adapter {name!r}": tensor for key, tensor in picked.items()})
    return saved


PATCH = Patch(
    id="save_gathered_adapter",
    library="peft",
    symptom="Under ZeRO-3, an adapter is saved as tensors of shape [0]",
    links=("deepspeedai/DeepSpeed#3620",),
    landed="peft.peft_model:gather_state_dict",
    hooks=(
        Hook(
            "peft.peft_model:PeftModel.save_pretrained",
            _save_pretrained,
            ("save_directory", "selected_adapters", "save_embedding_layers", "is_main_process", "kwargs"),
        ),
    ),
)
