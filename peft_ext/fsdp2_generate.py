"""`generate` works on a peft model that is the root of FSDP2's units.

It calls the base model directly, so FSDP2's hooks on the root never run, and the root's parameters stay sharded.
"""

from typing import Any

import torch

from quantshard.engines.fsdp import fsdp2
from quantshard.patching import Hook, Patch, Proceed, requirements


def _generate(proceed: Proceed, self: Any) -> object:
    """Runs it as a forward pass of the root, and leaves each unit sharded that was.

    A unit that stayed gathered would hide its shards from the optimizer, and keep its weights from before a step.
    """
    state = self._get_fsdp_state() if hasattr(type(self), "_get_fsdp_state") else None
    if state is None or state._training_state.name == "FORWARD":  # As after `register_fsdp_forward_method`.
        return proceed()
    state._lazy_init()
    sharded = [unit for each in state._state_ctx.all_states for unit in fsdp2.units_of(each) if unit.is_sharded]
    with torch.no_grad():
        state._pre_forward(self, (None,), {})  # On a GPU, older releases of torch need an argument.
    try:
        return proceed()
    finally:
        with torch.no_grad():
            state._post_forward(self, (), None)
        for unit in sharded:
            unit.reshard()


PATCH = Patch(
    module=__name__,
    symptom='Under FSDP2 without Trainer, generate fails with "mixed torch.Tensor and DTensor"',
    links=("huggingface/accelerate#3825",),
    needs=(requirements.FSDP2_TORCH,),
    uses=tuple(
        f"torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState.{name}"
        for name in ("_lazy_init", "_pre_forward", "_post_forward")
    ),
    landed=("peft.utils.other:as_fsdp2_forward",),
    hooks=tuple(
        Hook(f"peft.{model}.generate", _generate)
        for model in (
            "peft_model:PeftModel",
            "peft_model:PeftModelForCausalLM",
            "peft_model:PeftModelForSeq2SeqLM",
            "mixed_model:PeftMixedModel",
        )
    ),
)
