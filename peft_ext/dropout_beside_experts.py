"""`lora_dropout` applies to an adapter's linear layers, and not to the parameters that it targets, such as experts.

peft folds an adapter into such a parameter, so it has no input to drop values from, and peft refuses the whole config.
"""

import copy
from typing import Any

from torch import nn

from quantshard import log
from quantshard.patching import Hook, Patch, Proceed, after

_WRAPPER = "peft.tuners.lora.layer:ParamWrapper"


def _without_dropout(config: Any) -> Any:
    (config := copy.copy(config)).lora_dropout = 0.0
    return config


def _wrap_parameter(proceed: Proceed, config: Any = None, lora_dropout: float = 0.0) -> None:
    """Older releases pass the setting, and newer ones the config."""
    changes: dict[str, object] = {"lora_dropout": 0.0} if lora_dropout else {}
    if getattr(config, "lora_dropout", 0):
        changes["config"] = _without_dropout(config)
    proceed(**changes)


def _record_no_dropout(self: Any, model: nn.Module, adapter_name: str) -> None:
    """Keep the dropout out of the saved config, which unpatched peft could not open. The layers keep theirs."""
    from peft.tuners.lora.layer import ParamWrapper

    config = self.peft_config[adapter_name]
    wrappers = (each for each in model.modules() if isinstance(each, ParamWrapper))
    if getattr(config, "lora_dropout", 0) and any(adapter_name in each.lora_A for each in wrappers):
        self.peft_config[adapter_name] = _without_dropout(config)
        log.note(
            f"lora_dropout={config.lora_dropout} applies to the linear layers, and not to experts or other parameters."
        )


PATCH = Patch(
    module=__name__,
    symptom="A LoRA on experts is refused with any lora_dropout, such as TRL's default",
    fixed_in="peft<0.17",
    proposed_to="peft",
    hooks=(
        Hook(f"{_WRAPPER}.__init__", _wrap_parameter),
        Hook(f"{_WRAPPER}.update_layer", _wrap_parameter),
        after("peft.tuners.tuners_utils:BaseTuner.inject_adapter", _record_no_dropout),
    ),
)
