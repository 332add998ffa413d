"""An adapter that cannot be trained in this set-up is refused at the start, with the engine or setting that works."""

from typing import Any

from torch import nn

from quantshard.engines import adapter_limits
from quantshard.engines.fsdp import fsdp1, fsdp2
from quantshard.engines.zero3 import engine as zero3
from quantshard.patching.patch import Hook, Patch, Proceed
from quantshard.patching.requirements import FSDP2_TORCH

_ADALORA = "peft.tuners.adalora.model:AdaLoraModel"


def _inject_adapter(proceed: Proceed, self: Any, model: nn.Module, adapter_name: str) -> object:
    adapter_limits.check_modules_to_save(model, self.peft_config[adapter_name])
    return proceed()


def _make_fsdp1_unit(proceed: Proceed, state: nn.Module, fully_sharded_module: nn.Module) -> object:
    adapter_limits.check_fsdp_unit([fully_sharded_module])
    adapter_limits.check_fsdp1_unit(state, fully_sharded_module)
    return proceed()


def _make_fsdp2_unit(proceed: Proceed, modules: list[nn.Module]) -> object:
    adapter_limits.check_fsdp_unit(modules)
    return proceed()


def _start_fsdp1_unit(proceed: Proceed, self: Any) -> object:
    if fsdp1.is_cast(self):
        adapter_limits.check_fsdp1_cast([module for _, module, _ in self.flat_param._param_infos])
    return proceed()


def _configure_model(proceed: Proceed, self: Any, model: nn.Module) -> None:
    proceed()
    if not getattr(self, "torch_autocast_enabled", bool)():
        adapter_limits.check_zero3_dtypes(model)


def _adalora_forward(proceed: Proceed, self: nn.Module) -> object:
    adapter_limits.check_adalora_forward(self)
    return proceed()


def _adalora_prune(proceed: Proceed, self: nn.Module) -> object:
    adapter_limits.check_adalora_pruning(self)
    return proceed()


PATCH = Patch(
    module=__name__,
    symptom="Some adapters fail under an engine with errors that name no cause, or silently train nothing",
    links=("huggingface/peft#2916",),
    proposed_to="peft",
    hooks=(
        Hook("peft.tuners.tuners_utils:BaseTuner.inject_adapter", _inject_adapter),
        Hook(f"{_ADALORA}.forward", _adalora_forward),
        Hook(f"{_ADALORA}.update_and_allocate", _adalora_prune),
        Hook(fsdp1.UNIT, _make_fsdp1_unit),
        Hook(fsdp1.START_UNIT, _start_fsdp1_unit),
        Hook(fsdp2.UNIT, _make_fsdp2_unit, FSDP2_TORCH),
        Hook(zero3.CONFIGURE_MODEL, _configure_model, beside="keep_packed_bytes"),
    ),
)
