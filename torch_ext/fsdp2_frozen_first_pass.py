"""FSDP2 trains parameters that were frozen during its first forward pass, as under peft's `disable_adapter`.

That pass takes the dtypes of a unit's gradients from its trainable parameters, and finds none. TRL's GRPO and RLOO
start with such a pass, for the reference policy, when vLLM generates.
"""

from typing import Any

from quantshard.patching import Patch, before, requirements

_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup"


def _find_gradient_dtypes(self: Any) -> None:
    if self._orig_dtype is None and any(each.sharded_param.requires_grad for each in self.fsdp_params):
        self._init_mp_dtypes()


PATCH = Patch(
    module=__name__,
    symptom="Under FSDP2 with mixed precision, backward fails if the adapter was disabled in the first forward pass",
    links=("pytorch/pytorch#186998",),
    needs=(requirements.FSDP2_TORCH,),
    uses=(f"{_GROUP}._init_mp_dtypes",),
    landed=(f"{_GROUP}._init_mp_dtypes_if_unfrozen",),
    hooks=(before(f"{_GROUP}.post_backward", _find_gradient_dtypes),),
)
