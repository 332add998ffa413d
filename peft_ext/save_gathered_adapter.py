"""`PeftModel.save_pretrained` gathers the sharded tensors that it saves, or raises if it cannot."""

from typing import Any

from torch import nn

from quantshard import saving
from quantshard.engines import access
from quantshard.engines.fsdp import fsdp1
from quantshard.patching import Hook, Patch, Proceed, for_saving


def _save_pretrained(proceed: Proceed, self: nn.Module, save_embedding_layers: bool | str, **options: Any) -> None:
    if not saving.holds_shards(self):
        return proceed()
    if options.get("state_dict") is None and not any(map(access.is_released, self.parameters())):
        options.pop("state_dict", None)  # Under FSDP, a rank that leaves it to rank 0 has an empty one instead.
        wrapper = fsdp1.wrapper_of(self)
        if wrapper is not None and wrapper.sharding_strategy.name == "NO_SHARD" and not fsdp1.is_summoned(wrapper):
            options["state_dict"] = wrapper.state_dict()
    if not saving.leaves_it_to_rank0(self, options):
        names = [name for name in options.get("selected_adapters") or self.peft_config if name in self.peft_config]
        saving.AdapterState(self, names, save_embedding_layers).save(options, proceed)


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3, an adapter is saved as tensors of shape [0]",
    links=("deepspeedai/DeepSpeed#3620", "huggingface/peft#2035"),
    landed=("peft.utils.save_and_load:get_sharded_adapter_state_dict",),
    hooks=for_saving(fsdp1.REMEMBER_WRAPPER, Hook("peft.peft_model:PeftModel.save_pretrained", _save_pretrained)),
)
