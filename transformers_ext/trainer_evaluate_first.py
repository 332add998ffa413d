"""Trainer can train after `evaluate()` or `predict()`, as if neither had been called.

Under ZeRO-3 those start an engine without an optimizer, and cut the optimizer and scheduler out of DeepSpeed's config.
`train()` then takes that engine's hooks off the model, and goes on to use it. Under FSDP1 they wrap the model without
peft's policy, and `train()` takes the model inside the wrapper. Older accelerate refuses them under FSDP2.
"""

import copy
from typing import Any

import torch
from torch import nn

from quantshard.patching import Hook, Patch, Proceed, patcher, requirements


def _evaluate(proceed: Proceed, self: Any) -> object:
    """Notes what an evaluation changes if it is the first to hand the model to the engine."""
    if self.accelerator._models:
        return proceed()
    if self.is_deepspeed_enabled and self.deepspeed is None:
        vars(self).setdefault("_config_for_training", copy.deepcopy(_deepspeed_config(self)))
    if not self.is_fsdp_enabled:
        return proceed()
    self._evaluated_first = True
    if not getattr(self.accelerator, "is_fsdp2", False):
        _use_pefts_policy(self)
    elif requirements.is_installed("accelerate<1.16"):
        with patcher.wrapping(self.accelerator, "prepare", _prepare_with_optimizer):
            return proceed()
    return proceed()


def _deepspeed_config(trainer: Any) -> dict[str, Any]:
    return trainer.accelerator.state.deepspeed_plugin.hf_ds_config.config


def _use_pefts_policy(trainer: Any) -> None:
    """Sets FSDP1 up as `train()` does."""
    from transformers import trainer as module

    if hasattr(trainer, "_fsdp_qlora_plugin_updates"):
        trainer._fsdp_qlora_plugin_updates()
    elif module._is_peft_model(trainer.model):
        module.update_fsdp_plugin_peft(trainer.model, trainer.accelerator)


def _prepare_with_optimizer(prepare: Proceed, *args: object, **kwargs: object) -> object:
    """Gives a lone model an optimizer, which is never used, since accelerate shards it only along with one."""
    if len(args) == 1 and isinstance(model := args[0], nn.Module):
        return prepare(model, torch.optim.SGD(model.parameters()))[0]
    return prepare(*args, **kwargs)


def _train(proceed: Proceed, self: Any) -> object:
    if (saved := vars(self).pop("_config_for_training", None)) is not None:
        _deepspeed_config(self).clear()  # In place, since accelerate refers to it too.
        _deepspeed_config(self).update(saved)
        if self.deepspeed is not None:
            _drop_inference_engine(self)
    if not vars(self).pop("_evaluated_first", False):
        return proceed()
    from transformers import modeling_utils

    self.model_wrapped = self.model
    for module in self.model.modules():
        if hasattr(type(module), "reshard"):  # The optimizer must get FSDP2's shards, and not what is still gathered.
            module.reshard()
    with patcher.wrapping(modeling_utils, "extract_model_from_parallel", _keep_wrappers):
        return proceed()


def _keep_wrappers(unwrap: Proceed, model: nn.Module, **options: object) -> object:
    """transformers 4 would strip FSDP1's wrappers, which own the weights by now."""
    return model if options.get("recursive") and "_fsdp_wrapped_module" in model._modules else unwrap(model, **options)


def _drop_inference_engine(trainer: Any) -> None:
    engine = trainer.deepspeed
    engine.optimizer.partition_all_parameters()
    trainer.accelerator.free_memory()  # It destroys the engine.
    for name in ("module_forward_pre_hook", "module_forward_post_hook"):
        if handle := vars(engine).get(name):
            handle.remove()
    hooks = engine.module._forward_pre_hooks  # DeepSpeed 0.15 keeps no handle for the one that starts a pass.
    for key in [key for key, hook in hooks.items() if hook.__module__.startswith("deepspeed.")]:
        del hooks[key]
    for module in engine.module.modules():  # DeepSpeed would reuse these, which call the old engine.
        vars(module).pop("pre_bwd_fn", None)
        vars(module).pop("post_bwd_fn", None)
    trainer.model_wrapped, trainer.deepspeed = trainer.model, None


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3 or FSDP1, train() fails after evaluate() or predict()",
    links=("huggingface/transformers#48841",),
    needs=("accelerate",),
    uses=("transformers.trainer:_is_peft_model", "transformers.modeling_utils:extract_model_from_parallel"),
    landed=("transformers.trainer:Trainer._drop_inference_engine",),
    hooks=(
        Hook("transformers.trainer:Trainer.evaluation_loop", _evaluate),
        Hook("transformers.trainer:Trainer.train", _train),
    ),
)
