"""Ranks may differ in whether their batches have images, video or audio, and so in which towers they run."""

from typing import Any

from torch import nn

from quantshard.distributed import is_single_process
from quantshard.engines.fsdp import fsdp1
from quantshard.engines.fsdp.towers import Fsdp1Towers, Fsdp2Towers
from quantshard.engines.towers import layout, passes
from quantshard.engines.zero3 import engine as zero3
from quantshard.engines.zero3.towers import Zero3Towers
from quantshard.nn import quantized_weights
from quantshard.patching import Hook, Patch, Proceed, after, requirements

_ZERO3 = "zero3_partition_on_load"


def _layout_of(root: nn.Module) -> layout.Layout | None:
    """The layout of a quantized multimodal model that several ranks share."""
    found = None if is_single_process() else layout.find(root)
    return found if found and quantized_weights(root) else None


def _start_zero3(self: Any) -> None:
    if found := _layout_of(self.module):
        passes.install(self.module, Zero3Towers(found, self))


def _start_zero3_optimizer(self: Any) -> None:
    if isinstance(towers := passes.installed(self.module), Zero3Towers):
        towers.defer_gradients_of(self)


def _start_fsdp2(self: Any, modules: tuple[nn.Module, ...]) -> None:
    """Runs for each call of `fully_shard`, of which the root's is the last."""
    if found := _layout_of(modules[0]):
        passes.install(modules[0], Fsdp2Towers(found, self))


def _start_fsdp1(proceed: Proceed, self: Any, module: nn.Module) -> None:
    found = _layout_of(module)
    proceed()
    if found and self.sharding_strategy.name != "NO_SHARD":
        passes.install(self, Fsdp1Towers(found, self))


PATCH = Patch(
    module=__name__,
    symptom="A job hangs when only some ranks' batches have images, video or audio",
    links=("QwenLM/Qwen3-VL#346", "hiyouga/LlamaFactory#5714"),
    proposed_to="transformers",
    hooks=(
        after(f"{zero3.OFFLOAD}.__init__", _start_zero3, beside=_ZERO3),
        after(f"{zero3.OPTIMIZER}.create_reduce_and_remove_grad_hooks", _start_zero3_optimizer, beside=_ZERO3),
        after(
            "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState.init", _start_fsdp2, requirements.FSDP2_TORCH
        ),
        Hook(fsdp1.WRAPPER, _start_fsdp1),
    ),
)
