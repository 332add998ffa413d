"""`save_pretrained` of a sharded quantized model writes whole weights with their scales, or raises."""

import functools
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from quantshard.core.format import packed_layers
from quantshard.core.parameter import is_share
from quantshard.engines import fsdp
from quantshard.engines.access import is_released
from quantshard.engines.fsdp1 import REMEMBER_WRAPPER
from quantshard.errors import UnsupportedSetupError
from quantshard.ledger import wrapping
from quantshard.patch import Hook, Original, Patch
from quantshard.saving import gather as saving
from quantshard.saving.adapter_state import AdapterState, holds_shards
from quantshard.saving.plain_modules import plain_modules


def _save_pretrained(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if saving.leaves_it_to_rank0(kwargs) and (_has_released(model) or _has_fsdp_layers(model)):
        return None
    return _save_whole(original, model, kwargs, *args, **kwargs)


def _has_released(model: Any) -> bool:
    return any(map(is_released, model.parameters()))


def _has_fsdp_layers(model: Any) -> bool:
    return any(fsdp.has_taken(layer) for _, layer, _ in packed_layers(model))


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
    adapter = None
    if getattr(model, "_hf_peft_config_loaded", False):
        if not holds_shards(model):
            return save(is_main_process, state_dict)
        adapter = AdapterState(model, model.active_adapters())
        if not adapter.needs_all_ranks(state_dict):
            if state_dict:
                adapter.refuse_empty_tensors(state_dict)
            return save(is_main_process, state_dict)
    else:
        _refuse_lossy_base(model, state_dict)
        if not (_has_released(model) if state_dict is None else any(map(is_share, state_dict.values()))):
            return save(is_main_process, _tied_again(model, state_dict) if _has_fsdp_layers(model) else state_dict)

    if _has_released(model) or _has_fsdp_layers(model):
        saving.refuse_missing_state_dict(as_called)
    with saving.together():
        writes = saving.elect_writer(save_directory, is_main_process)
        if adapter:
            whole = adapter.gather(writes, state_dict)
        else:
            whole = saving.gather(model, state_dict or model.state_dict(keep_vars=True), writes)
        return save(True, whole) if writes else None


def _refuse_lossy_base(model: Any, state_dict: dict[str, Any] | None) -> None:
    saving.refuse_quantized_experts(model)
    if state_dict is not None:
        saving.refuse_empty_tensors(state_dict, model)
    if _has_fsdp_layers(model):
        if state_dict is None:
            raise UnsupportedSetupError(
                "FSDP has sharded this model's packed weights. Pass state_dict=accelerator.get_state_dict(model)."
            )
        saving.refuse_missing_scales(state_dict, model)


def _tied_again(model: Any, state_dict: Any) -> dict[str, Any]:
    """FSDP gathers a tied weight once for each of its names, and transformers would save all the copies."""
    ties = getattr(model, "all_tied_weights_keys", {}).items()
    pairs = [(copy, state_dict[source]) for copy, source in ties if {copy, source} <= state_dict.keys()]
    return {**state_dict, **{copy: source for copy, source in pairs if source.equal(state_dict[copy])}}


def _torch_state_dict(original: Original, model: Any, info: Any) -> Any:
    """torch gathers FSDP's tensors for a full state dict, and knows nothing of ZeRO-3's."""
    if not (info.handle_model and info.full_state_dict and _has_released(model)):
        return original(model, info)
    with saving.together():
        whole = saving.gather(model, model.state_dict(keep_vars=True), not info.cpu_offload or dist.get_rank() == 0)
    with wrapping(model, "state_dict", lambda state_dict: whole):
        return original(model, info)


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
        if state_dict and getattr(model, "_hf_peft_config_loaded", False) and holds_shards(model):
            stack.enter_context(plain_modules(model, state_dict))
        return original(model, directory, writes, state_dict, *args, **kwargs)


PATCH = Patch(
    id="save_gathered_model",
    library="transformers",
    symptom="Under ZeRO-3, save_pretrained writes empty tensors",
    links=("deepspeedai/DeepSpeed#3620",),
    landed="transformers.integrations.deepspeed:gather_zero3_state_dict",
    hooks=(
        REMEMBER_WRAPPER,
        Hook(saving.TORCH_STATE_DICT, _torch_state_dict, ("model", "info")),
        Hook(
            "transformers.modeling_utils:PreTrainedModel.save_pretrained",
            _save_pretrained,
            ("save_directory", "is_main_process", "state_dict"),
        ),
    ),
)
