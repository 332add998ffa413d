"""A quantized model is gathered by layer, in one collective, while the layer before it computes."""

from typing import Any

import torch
from torch import Tensor, nn

from quantshard import core
from quantshard.engines import zero3, zero3_bytes, zero3_prefetch, zero3_units
from quantshard.patch import Hook, Patch, Proceed


def _configure_model(proceed: Proceed, self: Any, model: nn.Module) -> None:
    """Tells the leaf modules that DeepSpeed picks by itself from those that the user asked for."""
    others = [module for module in model.modules() if not zero3_units.is_leaf(module)]
    proceed()
    if "leaf_module" not in self._config._param_dict.get("zero_optimization", {}):
        for module in filter(zero3_units.is_leaf, others):
            module._leaf_by_default = True
    if self.zero_optimization_partition_weights() and core.has_packed(model):
        model._zero3_config = self._config.zero_config


def _register_hooks(proceed: Proceed, self: Any, module: nn.Module) -> None:
    """Trainers take the hooks off to generate, and then call this again."""
    proceed()
    config = vars(module).get("_zero3_config") if module is self.module else None
    if config is None or getattr(self, "zenflow", False):  # ZenFlow transposes parameters in the hooks.
        return
    zero3_bytes.install(list(module.parameters()), config)
    zero3_prefetch.install(self)
    if self.offload_device != "nvme":  # There each gathered parameter takes one of the user's few swap buffers.
        zero3_units.install(self, zero3_units.choose(module, config.max_live_parameters))


def _linear(proceed: Proceed, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """DeepSpeed's takes the host several times as long. With a bias it rounds differently, so then it stays."""
    if bias is None and zero3_units.can_use_torchs_linear(weight):
        return torch._C._nn.linear(input, weight)
    return proceed()


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3, a QLoRA step makes up to 26 all-gathers per layer, and is several times slower than unsharded",
    uses=(zero3_prefetch.GATHER,),
    hooks=(
        Hook(zero3.CONFIGURE_MODEL, _configure_model),
        Hook(f"{zero3.OFFLOAD}._register_deepspeed_module", _register_hooks, "deepspeed>=0.16.4"),
        Hook(f"{zero3.OFFLOAD}._register_hooks_recursively", _register_hooks, "deepspeed<0.16.4"),
        Hook(f"{zero3.PARTITIONING}:zero3_linear_wrap", _linear),
    ),
)
