"""Under ZeRO-3 or FSDP, `Trainer.save_model` writes the same adapter as an unsharded run.

Unpatched, Trainer leaves frozen parameters out under ZeRO-3, although peft saves resized embeddings. It also runs a
sharded prompt encoder on the writing rank alone, gives no tensors to the writers on other nodes, and writes nothing
with a sharded state dict type.
"""

from contextlib import ExitStack
from typing import Any

from quantshard import saving
from quantshard.engines.fsdp import fsdp1
from quantshard.patching import Hook, Patch, Proceed, for_saving, patcher


def _save_model(proceed: Proceed, self: Any) -> None:
    """Gathers the adapter on all ranks, and gives it to Trainer wherever Trainer asks for a state dict."""
    model = saving.unwrapped(self.model)
    engine = self.model_wrapped if hasattr(self.model_wrapped, "zero_optimization_stage") else None
    under_zero3 = engine is not None and engine.zero_optimization_stage() == 3
    has_adapter = saving.is_peft_model(model) or vars(model).get("_hf_peft_config_loaded")
    if not (has_adapter and (under_zero3 or (self.is_fsdp_enabled and saving.holds_shards(model)))):
        return proceed()

    with ExitStack() as stack:
        stack.enter_context(saving.together())
        state_dict = saving.AdapterState(model, list(model.peft_config)).gather(self.args.should_save)
        if self.args.should_save:
            stack.enter_context(saving.plain_modules(model, state_dict))

        def gathered(ask: Proceed, *args: object, **kwargs: object) -> object:
            return state_dict if self.args.should_save else {}

        def after_the_save(push: Proceed, *args: object, **kwargs: object) -> object:
            stack.close()  # The other ranks need not wait for an upload.
            return push(*args, **kwargs)

        stack.enter_context(patcher.wrapping(self, "push_to_hub", after_the_save))
        stack.enter_context(patcher.wrapping(self.accelerator, "get_state_dict", gathered))
        if under_zero3:
            stack.enter_context(patcher.wrapping(engine, "_zero3_consolidated_16bit_state_dict", gathered))
        else:
            if self.model is not model:  # FSDP1's wrapper would gather again, without the units that were replaced.
                stack.enter_context(patcher.wrapping(self.model, "state_dict", gathered))
            plugin = self.accelerator.state.fsdp_plugin
            stack.enter_context(
                patcher.overriding(plugin, state_dict_type=type(plugin.state_dict_type).FULL_STATE_DICT)
            )
        proceed()


PATCH = Patch(
    module=__name__,
    symptom="Trainer saves an adapter without its resized embeddings, and hangs on saving a prompt",
    links=("huggingface/peft#2415", "huggingface/peft#869"),
    needs=("peft", "accelerate"),
    landed=("transformers.trainer:Trainer._has_sharded_adapter",),
    hooks=for_saving(fsdp1.REMEMBER_WRAPPER, Hook("transformers.trainer:Trainer.save_model", _save_model)),
)
