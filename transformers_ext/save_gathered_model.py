"""`save_pretrained` of a sharded quantized model writes whole weights with their scales, or raises."""

import functools
from contextlib import ExitStack
from typing import Any

import torch

from quantshard.errors import UnsupportedSetupError
from quantshard.ledger import wrapping
from quantshard.patch import Hook, Original, Patch
from quantshard.sharding import packed, saving
from quantshard.sharding.access import is_released, layer_scales, read_whole


def _save_pretrained(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if saving.leaves_it_to_rank0(kwargs) and any(map(is_released, model.parameters())):
        return None
    return _save_whole(original, model, kwargs, *args, **kwargs)


def _save_whole(
    original: Original,
    model: Any,
    as_called: dict[str, Any],
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    save = functools.partial(_save, original, model, save_directory, args, kwargs)
    adapter_only = getattr(model, "_hf_peft_config_loaded", False)
    if not adapter_only:
        saving.refuse_quantized_experts(model)
    if state_dict is not None:
        saving.refuse_empty_tensors(
            model.get_adapter_state_dict(state_dict=state_dict) if adapter_only else state_dict, model
        )
        return save(is_main_process, state_dict)
    if not adapter_only and any(packed.is_wrapped_by_fsdp(layer) for _, layer in packed.quantized_layers(model)):
        raise UnsupportedSetupError(
            "FSDP has sharded this model's 4-bit weights. Pass state_dict=accelerator.get_state_dict(model)."
        )
    if not any(map(is_released, model.parameters())):
        return save(is_main_process, None)

    tensors = model.state_dict(keep_vars=True)
    if adapter_only:
        wanted = {id(tensor) for tensor in model.get_adapter_state_dict(state_dict=tensors).values()}
        tensors = {key: tensor for key, tensor in tensors.items() if id(tensor) in wanted}
        if not any(map(is_released, tensors.values())):
            return save(is_main_process, None)
    saving.refuse_missing_state_dict(as_called)
    writes = saving.elect_writer(save_directory, is_main_process)
    try:
        whole = _gather(model, tensors, keep=writes)
        return save(True, whole) if writes else None
    finally:
        saving.wait_for_writer()


def _gather(model: torch.nn.Module, tensors: dict[str, Any], keep: bool) -> dict[str, Any]:
    """One tensor at a time, into the writer's RAM."""
    whole: dict[str, Any] = {}
    for prefix, layer in packed.quantized_layers(model):
        if f"{prefix}weight" in tensors:
            entries = packed.scale_entries(prefix, layer, layer_scales(layer))
            whole.update(entries if keep else dict.fromkeys(entries))
    copies: dict[int, Any] = {}  # Tied weights must stay one tensor.
    for key, tensor in tensors.items():
        if key not in whole:
            if id(tensor) not in copies:
                value = read_whole(tensor) if isinstance(tensor, torch.Tensor) else tensor
                copies[id(tensor)] = (value.cpu() if isinstance(value, torch.Tensor) else value) if keep else None
            whole[key] = copies[id(tensor)]
    return whole


def _save(
    original: Original, model: Any, directory: Any, args: Any, kwargs: Any, writes: bool, state_dict: Any
) -> Any:
    def keep_given(ask_quantizer: Original, *args: Any, **kwargs: Any) -> Any:
        """transformers replaces the caller's state dict with the quantizer's, which is None for bitsandbytes."""
        theirs, metadata = ask_quantizer(*args, **kwargs)
        return state_dict if theirs is None else theirs, metadata

    quantizer = getattr(model, "hf_quantizer", None)
    with ExitStack() as stack:
        if state_dict and hasattr(quantizer, "get_state_dict_and_metadata"):
            stack.enter_context(wrapping(quantizer, "get_state_dict_and_metadata", keep_given))
        return original(model, directory, writes, state_dict, *args, **kwargs)


PATCH = Patch(
    id="save_gathered_model",
    library="transformers",
    symptom="Under ZeRO-3, save_pretrained writes empty tensors",
    links=("deepspeedai/DeepSpeed#3620",),
    landed="transformers.integrations.deepspeed:gather_zero3_state_dict",
    hooks=(
        Hook(
            "transformers.modeling_utils:PreTrainedModel.save_pretrained",
            _save_pretrained,
            ("save_directory", "is_main_process", "state_dict"),
        ),
    ),
)
