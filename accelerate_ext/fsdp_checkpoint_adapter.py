"""An adapter is saved into an FSDP checkpoint, and loaded from it, correctly.

accelerate hands peft the wrapped model on every rank, but peft knows neither FSDP1's parameter names nor that only
rank 0 may have the tensors. peft also saves only a prompt encoder's output, and cannot load that into a sharded
encoder.
"""

import re
from pathlib import Path

import torch

from quantshard import saving
from quantshard.engines.fsdp import fsdp1
from quantshard.nn import key_prefix
from quantshard.patching import Hook, Patch, Proceed, before, patcher
from quantshard.saving import adapter_keys

_UNLOADABLE_KEYS = re.compile(r"^word_embeddings\.|\.weight\.")
"""Frozen entries that torch leaves in FSDP2's full state dict and cannot load: peft's alias for the embeddings, and
the scales of 4-bit weights."""


def _get_state_dict(proceed: Proceed, model: torch.nn.Module, adapter_only: bool, sd_options: object = None) -> object:
    """Returns the adapter's state dict for a checkpoint, with the weights of its prompt encoder if it has one."""
    inner = saving.unwrapped(model)
    if not (adapter_only and saving.is_peft_model(inner)):
        return proceed()
    wrapper, is_full = fsdp1.wrapper_of(inner), getattr(sd_options, "full_state_dict", False)
    if wrapper is not None and getattr(wrapper._state_dict_config, "rank0_only", False):
        tensors = proceed(adapter_only=False)
        if torch.distributed.get_rank() != 0:
            return {}
    elif is_full or not inner.active_peft_config.is_prompt_learning:
        return proceed()
    elif wrapper is not None:
        tensors = proceed(adapter_only=False)
        tensors |= _gather(wrapper, {key: tensors[key] for key in tensors if inner.active_adapter in key.split(".")})
    else:
        with saving.together():
            tensors = saving.AdapterState(inner, [inner.active_adapter]).gather(keep=True)
    with patcher.wrapping(model, "state_dict", lambda state_dict: tensors), saving.plain_modules(inner, tensors):
        return proceed() | {key: tensors[key] for key in adapter_keys.unsaved_encoder(tensors, inner.active_adapter)}


def _gather(wrapper: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """All-gathers these entries of a sharded FSDP1 state dict."""
    from torch.distributed._state_dict_utils import _gather_state_dict

    return _gather_state_dict(tensors, pg=wrapper.process_group, device=wrapper.compute_device)


def _set_state_dict(
    proceed: Proceed,
    model: torch.nn.Module,
    state_dict: dict[str, torch.Tensor],
    adapter_only: bool,
    sd_options: object = None,
) -> object:
    """Loads an adapter's state dict into a model that FSDP has wrapped."""
    wrapper = fsdp1.wrapper_of(inner := saving.unwrapped(model))
    if not (adapter_only and saving.is_peft_model(inner)):
        return proceed()
    if getattr(sd_options, "full_state_dict", False):
        return proceed(
            state_dict={key: tensor for key, tensor in state_dict.items() if not _UNLOADABLE_KEYS.search(key)}
        )
    if inner.active_peft_config.is_prompt_learning:
        return _load_prompt_adapter(inner, state_dict) if saving.holds_shards(inner) else proceed()
    if wrapper is None:
        return proceed()
    # peft only translates the keys, on the inner model. The wrapper then loads them.
    keys, translated = dict.fromkeys(_state_dict_keys(inner), torch.empty(0)), {}
    with (
        patcher.wrapping(inner, "state_dict", lambda state_dict: keys),
        patcher.wrapping(inner, "load_state_dict", lambda load, tensors, **options: translated.update(tensors)),
        saving.plain_modules(inner, keys),
    ):
        proceed(model=inner)
    return wrapper.load_state_dict(translated, strict=False)


def _load_prompt_adapter(model: torch.nn.Module, saved: dict[str, torch.Tensor]) -> object:
    """Loads a prompt adapter through FSDP. peft would write the full prompt into the encoder's sharded weights."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    tensors = adapter_keys.prompt_adapter_state(_state_dict_keys(model), model.active_adapter, saved)
    if (wrapper := fsdp1.wrapper_of(model)) is None:
        return set_model_state_dict(model, tensors, options=StateDictOptions(full_state_dict=True, strict=False))
    with wrapper.state_dict_type(wrapper, torch.distributed.fsdp.StateDictType.FULL_STATE_DICT):
        return wrapper.load_state_dict(_gather(wrapper, tensors), strict=False)


def _require_prompt_encoder(model: torch.nn.Module, input_dir: str, model_index: int, adapter_only: bool) -> None:
    """Raises a clear error if a sharded checkpoint lacks the prompt encoder. torch would only name a missing key."""
    from torch.distributed.checkpoint import FileSystemReader

    inner, folder = saving.unwrapped(model), Path(input_dir, f"pytorch_model_fsdp_{model_index}")
    if adapter_only and saving.is_peft_model(inner) and (folder / ".metadata").exists():
        saved = {key.removeprefix("model.") for key in FileSystemReader(folder).read_metadata().state_dict_metadata}
        adapter_keys.require_encoder(_state_dict_keys(inner), inner.active_adapter, saved)


def _state_dict_keys(model: torch.nn.Module) -> list[str]:
    """The keys of the model's state dict, found without gathering it."""
    wrapper = fsdp1.wrapper_of(model)
    root = model if wrapper is None else wrapper
    names = [name for name, _ in (*root.named_parameters(), *root.named_buffers())]
    for path, unit in root.named_modules():
        if wrapper is not None and isinstance(unit, type(wrapper)) and unit._flat_param is not None:
            names += [f"{path}.{name}" for name in unit._flat_param._fqns]
    return [key_prefix(name).removesuffix(".") for name in names if not name.endswith("_flat_param")]


PATCH = Patch(
    module=__name__,
    symptom="Under FSDP1, resuming silently leaves the adapter untrained; under FSDP2, a prompt fails to resume",
    needs=("peft",),
    uses=("torch.distributed._state_dict_utils:_gather_state_dict",),
    landed=("accelerate.utils.fsdp_utils:_plain_copy",),
    hooks=(
        fsdp1.REMEMBER_WRAPPER,
        Hook("accelerate.utils.fsdp_utils:_get_model_state_dict", _get_state_dict, saves=True),
        Hook("accelerate.utils.fsdp_utils:_set_model_state_dict", _set_state_dict),
        before("accelerate.utils.fsdp_utils:load_fsdp_model", _require_prompt_encoder),
        before("accelerate.utils:load_fsdp_model", _require_prompt_encoder),
        before("transformers.trainer:load_fsdp_model", _require_prompt_encoder, "transformers"),
    ),
)
