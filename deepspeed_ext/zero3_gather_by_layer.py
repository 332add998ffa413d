"""Under ZeRO-3, each layer of a quantized model is gathered in one all-gather, while the previous layer computes."""

from typing import Any

import torch
from torch import Tensor, nn

from quantshard.engines.zero3 import byte_gather, engine as zero3, prefetch, unit_hooks
from quantshard.formats import has_packed
from quantshard.nn.fused import saved_tensor_hooks
from quantshard.patching import Hook, Patch, Proceed, after


def _configure_model(proceed: Proceed, self: Any, model: nn.Module) -> None:
    """Marks a quantized model, and notes which leaf modules DeepSpeed chose without being asked."""
    not_leaves = [module for module in model.modules() if not unit_hooks.is_leaf(module)]
    proceed()
    if self.zero_optimization_partition_weights() and has_packed(model):
        config = model._zero3_config = self._config.zero_config
        if config.offload_param and config.offload_param.device == "nvme":
            unit_hooks.refuse_experts_by_module(model, "parameters on NVMe")
        if getattr(config, "zenflow", None):
            unit_hooks.refuse_experts_by_module(model, "ZenFlow")
        if "leaf_module" not in self._config._param_dict.get("zero_optimization", {}):
            for module in filter(unit_hooks.is_leaf, not_leaves):
                module._leaf_by_default = True


def _register_hooks(self: Any, module: nn.Module) -> None:
    """Replaces ZeRO-3's per-module hooks with per-layer ones. Trainers repeat this after they have generated."""
    config = vars(module).get("_zero3_config") if module is self.module else None
    if config is None or getattr(self, "zenflow", False):  # ZenFlow transposes parameters in the hooks.
        return
    byte_gather.install(list(module.parameters()), config)
    prefetch.install(self)
    if self.offload_device != "nvme":  # There each gathered parameter takes one of the user's few swap buffers.
        unit_hooks.install(self, unit_hooks.choose(module, config.max_live_parameters))


def _partition(proceed: Proceed, self: Any, param_list: list[nn.Parameter], has_been_updated: bool) -> None:
    """Leaves parameters gathered that a running layer still uses when a `GatheredParameters` block ends.

    DeepSpeed would refuse to release them. If the block changed them, they are partitioned and gathered again.
    """
    held = {
        each: set(each.ds_active_sub_modules)
        for each in param_list
        if "_in_unit" in vars(each) and each.ds_active_sub_modules
    }
    proceed(param_list=[each for each in param_list if each not in held])
    for parameter, holders in held.items() if has_been_updated else ():
        parameter.ds_active_sub_modules.clear()
        proceed(param_list=[parameter])
        parameter.all_gather()
        parameter.ds_active_sub_modules.update(holders)


def _linear(proceed: Proceed, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Uses torch's linear where that is safe, since DeepSpeed's takes several times as much host time.

    With a bias the two round differently, so DeepSpeed's is kept.
    """
    return torch._C._nn.linear(input, weight) if bias is None and _saves_no_weight(weight) else proceed()


def _saves_no_weight(weight: Tensor) -> bool:
    """Whether torch's linear would keep no reference to `weight` for backward.

    It saves a view of the weight, except under activation checkpointing, and autocast saves a copy.
    """
    if torch.compiler.is_compiling():
        return False
    if "_in_unit" not in vars(weight):  # Such as one that bitsandbytes has just decoded.
        return not (torch.is_grad_enabled() or isinstance(weight, nn.Parameter))
    if torch._C._is_any_autocast_enabled() and weight.dtype != torch.get_autocast_dtype(weight.device.type):
        return False
    hooks = saved_tensor_hooks()
    return getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" if hooks else not torch.is_grad_enabled()


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3, a QLoRA step makes up to 26 all-gathers per layer, and takes 4 to 7 times an unsharded one",
    links=("hiyouga/LlamaFactory#9528", "deepspeedai/DeepSpeed#4966"),
    uses=prefetch.USED,
    landed=("deepspeed.runtime.engine:DeepSpeedEngine._zero3_gathers_by_layer",),
    hooks=(
        Hook(zero3.CONFIGURE_MODEL, _configure_model),
        after(f"{zero3.OFFLOAD}._register_deepspeed_module", _register_hooks, "deepspeed>=0.16.4"),
        after(f"{zero3.OFFLOAD}._register_hooks_recursively", _register_hooks, "deepspeed<0.16.4"),
        Hook(f"{zero3.PARTITIONING}:Init._partition", _partition),
        Hook(f"{zero3.PARTITIONING}:zero3_linear_wrap", _linear),
    ),
)
