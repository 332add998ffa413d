"""An adapter that cannot be trained in this set-up is refused early, and the error names a set-up that works."""

from typing import Any

from torch import nn

from quantshard.engines import adapter_limits
from quantshard.engines.fsdp import fsdp1, fsdp2
from quantshard.engines.zero3 import engine as zero3
from quantshard.patching import Patch, after, before, requirements

_ADALORA = "peft.tuners.adalora.model:AdaLoraModel"


def _check_config(self: Any, model: nn.Module, adapter_name: str) -> None:
    adapter_limits.check_modules_to_save(model, self.peft_config[adapter_name])


def _check_fsdp1_unit(state: nn.Module, fully_sharded_module: nn.Module) -> None:
    adapter_limits.check_fsdp_unit([fully_sharded_module])
    adapter_limits.check_fsdp1_unit(state, fully_sharded_module)


def _check_fsdp1_cast(self: Any) -> None:
    if fsdp1.is_cast(self):
        adapter_limits.check_fsdp1_cast([module for _, module, _ in self.flat_param._param_infos])


def _check_zero3_dtypes(self: Any, model: nn.Module) -> None:
    if not getattr(self, "torch_autocast_enabled", bool)():
        adapter_limits.check_zero3_dtypes(model)


PATCH = Patch(
    module=__name__,
    symptom="Some adapters fail under an engine with errors that name no cause, or silently train nothing",
    links=("huggingface/peft#2916",),
    proposed_to="peft",
    hooks=(
        before("peft.tuners.tuners_utils:BaseTuner.inject_adapter", _check_config),
        before(f"{_ADALORA}.forward", lambda self: adapter_limits.check_adalora_forward(self)),
        before(f"{_ADALORA}.update_and_allocate", lambda self: adapter_limits.check_adalora_pruning(self)),
        before(fsdp1.UNIT, _check_fsdp1_unit),
        before(fsdp1.START_UNIT, _check_fsdp1_cast),
        before(fsdp2.UNIT, lambda modules: adapter_limits.check_fsdp_unit(modules), requirements.FSDP2_TORCH),
        after(zero3.CONFIGURE_MODEL, _check_zero3_dtypes, beside="keep_packed_bytes"),
    ),
)
