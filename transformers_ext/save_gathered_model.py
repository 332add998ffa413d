"""`save_pretrained` of a sharded quantized model writes whole weights with their scales, or raises."""

import functools
import inspect
from contextlib import nullcontext
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from quantshard import core, ledger
from quantshard.engines import access, fsdp, fsdp1
from quantshard.patch import Hook, Original, Patch
from quantshard.saving import gather as saving
from quantshard.saving.adapter_state import AdapterState, holds_shards


def _save_pretrained(original: Original, model: nn.Module, *args: object, **kwargs: object) -> None:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    directory, is_main = call.arguments["save_directory"], call.arguments.get("is_main_process", True)
    given = call.arguments.get("state_dict")
    released = any(map(access.is_released, model.parameters()))
    under_fsdp = any(fsdp.has_taken(layer) for _, layer, _ in core.packed_layers(model))
    as_called = call.arguments if released or under_fsdp or given is not None else {}
    write = functools.partial(_write, original, model, call)
    if saving.leaves_it_to_rank0(kwargs) and (released or under_fsdp):
        return None
    if getattr(model, "_hf_peft_config_loaded", False):
        if not holds_shards(model):
            return write(given)
        return AdapterState(model, model.active_adapters()).save(directory, is_main, as_called, write)

    saving.refuse_quantized_experts(model)
    saving.refuse_empty_tensors(given or {}, model)
    if under_fsdp:
        saving.refuse_missing_scales(given, model)
    if not (released if given is None else any(map(core.is_share, given.values()))):
        return write(_tied_again(model, given) if under_fsdp and given else given)
    saving.refuse_missing_state_dict(kwargs)
    collect = functools.partial(saving.gather, model, given or model.state_dict(keep_vars=True))
    saving.write_gathered(directory, is_main, collect, write)


def _write(original: Original, model: nn.Module, call: inspect.BoundArguments, state_dict: object) -> None:
    def keep_given(ask_quantizer: Original, *args: object, **kwargs: object) -> object:
        """transformers replaces the caller's state dict with the quantizer's, which is None for bitsandbytes."""
        theirs, metadata = ask_quantizer(*args, **kwargs)
        return state_dict if theirs is None else theirs, metadata

    call.arguments["state_dict"], quantizer = state_dict, getattr(model, "hf_quantizer", None)
    asks = state_dict and hasattr(quantizer, "get_state_dict_and_metadata")
    with ledger.wrapping(quantizer, "get_state_dict_and_metadata", keep_given) if asks else nullcontext():
        original(*call.args, **call.kwargs)


def _tied_again(model: Any, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """FSDP gathers a tied weight once for each of its names, and transformers would save all the copies."""
    ties = getattr(model, "all_tied_weights_keys", {}).items()
    pairs = [(copy, state_dict[source]) for copy, source in ties if {copy, source} <= state_dict.keys()]
    return {**state_dict, **{copy: source for copy, source in pairs if source.equal(state_dict[copy])}}


def _torch_state_dict(original: Original, model: Any, info: Any) -> object:
    """torch gathers FSDP's tensors for a full state dict, and knows nothing of ZeRO-3's."""
    if not (info.handle_model and info.full_state_dict and any(map(access.is_released, model.parameters()))):
        return original(model, info)
    with saving.together():
        whole = saving.gather(model, model.state_dict(keep_vars=True), not info.cpu_offload or dist.get_rank() == 0)
    with ledger.wrapping(model, "state_dict", lambda state_dict: whole):
        return original(model, info)


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3, save_pretrained writes empty tensors",
    links=("deepspeedai/DeepSpeed#3620",),
    landed="transformers.integrations.deepspeed:gather_zero3_state_dict",
    hooks=(
        fsdp1.REMEMBER_WRAPPER,
        Hook(saving.TORCH_STATE_DICT, _torch_state_dict, ("model", "info")),
        Hook(
            "transformers.modeling_utils:PreTrainedModel.save_pretrained",
            _save_pretrained,
            ("save_directory", "is_main_process", "state_dict"),
        ),
    ),
)
