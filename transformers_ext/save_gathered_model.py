"""`save_pretrained` of a sharded quantized model writes full weights with their scales, or raises."""

import functools
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from quantshard import saving
from quantshard.distributed import is_shard
from quantshard.engines import access
from quantshard.engines.fsdp import common as fsdp, fsdp1
from quantshard.engines.sharding import load_group_of_model
from quantshard.nn import quantized_weights
from quantshard.patching import Hook, Patch, Proceed, for_saving, patcher
from quantshard.saving import upstream_keys


def _save_pretrained(proceed: Proceed, self: nn.Module, **options: Any) -> None:
    given, write = options.get("state_dict"), functools.partial(_write, proceed, self)
    released, under_fsdp = any(map(access.is_released, self.parameters())), fsdp.taken_weights(self)
    if given is None and not (released or under_fsdp):
        options.pop("state_dict", None)
    if (released or under_fsdp) and saving.leaves_it_to_rank0(self, options):
        return None
    if getattr(self, "_hf_peft_config_loaded", False):
        adapter = saving.AdapterState(self, self.active_adapters())
        return adapter.save(options, write) if saving.holds_shards(self) else write(given)

    saving.refuse_quantized_experts(self)
    saving.refuse_empty_tensors(given or {}, self)
    if under_fsdp:
        saving.refuse_missing_scales(upstream_keys.as_stored(self, given), self)
    if not (released if given is None else any(map(is_shard, given.values()))):
        return write(_with_ties_restored(self, given) if under_fsdp and given else given)
    collect = functools.partial(saving.gather, self, given or self.state_dict(keep_vars=True))
    saving.write_gathered(self, options, collect, write)


def _write(proceed: Proceed, model: nn.Module, state_dict: Any) -> None:
    """Calls transformers' own `save_pretrained` with full tensors, under the keys of the original checkpoint."""

    def keep_given(ask_quantizer: Proceed, *args: object, **kwargs: object) -> object:
        """Keeps our state dict. transformers would replace it with the quantizer's, which is None for bitsandbytes."""
        theirs, metadata = ask_quantizer(*args, **kwargs)
        return state_dict if theirs is None else theirs, metadata

    def is_first_holder(ask: Proceed, is_main_process: bool) -> bool:
        """Writes on the first rank that has this model.

        transformers would use global rank 0, which may not have it.
        """
        return is_main_process and saving.rank_among_holders(model) == 0

    if any(weight.packing for weight in quantized_weights(model)):
        state_dict = upstream_keys.as_stored(model, state_dict or model.state_dict())
    quantizer = getattr(model, "hf_quantizer", None) if state_dict else None
    in_subgroup = model if load_group_of_model(model) else None
    with patcher.wrapping_each(
        [
            (quantizer, "get_state_dict_and_metadata", keep_given),
            (in_subgroup, "should_save_on_this_rank", is_first_holder),
        ]
    ):
        proceed(state_dict=state_dict)


def _with_ties_restored(model: nn.Module, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Makes tied weights one tensor again. FSDP gathers a copy for each name, and transformers would save them all."""
    ties = getattr(model, "all_tied_weights_keys", {}).items()
    pairs = [(copy, state_dict[source]) for copy, source in ties if {copy, source} <= state_dict.keys()]
    return {**state_dict, **{copy: source for copy, source in pairs if source.equal(state_dict[copy])}}


def _torch_state_dict(proceed: Proceed, model: nn.Module, info: Any) -> object:
    """Gathers ZeRO-3's partitions for torch's full state dict. torch itself gathers only FSDP's shards."""
    if not (info.handle_model and info.full_state_dict and any(map(access.is_released, model.parameters()))):
        return proceed()
    with saving.together(load_group_of_model(model)):
        full = saving.gather(model, model.state_dict(keep_vars=True), not info.cpu_offload or dist.get_rank() == 0)
    # torch looks each key up in the model, and before bitsandbytes 0.50 fails on the scales' keys.
    scales = {key: full.pop(key) for layer in quantized_weights(model) for key in layer.scale_keys if key in full}
    with patcher.wrapping(model, "state_dict", lambda state_dict: full):
        state_dict = proceed()
    return state_dict and state_dict | ({} if info.ignore_frozen_params else scales)


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3, save_pretrained writes empty tensors",
    links=("deepspeedai/DeepSpeed#3620",),
    landed=("transformers.integrations.deepspeed:gather_zero3_weights_for_save",),
    hooks=for_saving(
        fsdp1.REMEMBER_WRAPPER,
        Hook(saving.TORCH_STATE_DICT, _torch_state_dict),
        Hook("transformers.modeling_utils:PreTrainedModel.save_pretrained", _save_pretrained),
    ),
)
