"""Tells the patches, while one of TRL's trainers loads a model by its name, what that model is for."""

import functools
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from quantshard.patching import Hook, Proceed, patcher, scope

_TRAINERS = {
    "sft_trainer": "SFTTrainer",
    "dpo_trainer": "DPOTrainer",
    "grpo_trainer": "GRPOTrainer",
    "rloo_trainer": "RLOOTrainer",
    "reward_trainer": "RewardTrainer",
    "kto_trainer": "KTOTrainer",
    "distillation_trainer": "DistillationTrainer",
    "async_grpo_trainer": "AsyncGRPOTrainer",
}
NEEDS = "trl>=1.20"


@dataclass(frozen=True)
class Request:
    """One call of TRL's `create_model_from_path`."""

    name: str
    is_trained: bool
    """False for a reference model or a teacher."""
    peft_config: Any
    """The trainer's. None if it trains all weights, or was given a model that has its adapter already."""
    args: Any
    """The trainer's `TrainingArguments`, or None for the defaults."""
    has_own_quantization: bool
    """Whether the script has chosen the `quantization_config`."""


current_request = ContextVar[Request | None]("quantshard_trl_request", default=None)


def _init_trainer(module: str, proceed: Proceed, model: object, args: object, peft_config: object) -> None:
    untouched = [model] if isinstance(model, str) else []  # The trained model is loaded first.

    def create_model(create: Proceed, name: str, *others: object, **kwargs: object) -> object:
        request = Request(name, bool(untouched), peft_config, args, "quantization_config" in kwargs)
        untouched.clear()
        with scope.setting(current_request, request):
            return create(name, *others, **kwargs)

    with patcher.wrapping(sys.modules[module], "create_model_from_path", create_model):
        proceed()


HOOKS = tuple(
    Hook(f"trl.trainer.{module}:{name}.__init__", functools.partial(_init_trainer, f"trl.trainer.{module}"))
    for module, name in _TRAINERS.items()
)
