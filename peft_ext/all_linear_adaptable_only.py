"""`target_modules="all-linear"` leaves out the linear layers that peft cannot adapt.

DeepSeek-V4's grouped linear layer is an `nn.Linear` by class, but each group of its input meets only some rows of the
weight, so an adapter's output has another shape. And peft itself refuses `out_proj` in Mamba's layers, as in Nemotron.
"""

from typing import Any

from torch import nn

from quantshard.architectures import is_grouped_linear
from quantshard.patching import Hook, Patch, Proceed


def _is_adaptable(config: Any, model: nn.Module, path: str) -> bool:
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(config, model, path.rpartition(".")[2])
    except ValueError:
        return False
    return not is_grouped_linear(model.get_submodule(path))


def _all_linear(proceed: Proceed, peft_config: Any, model: nn.Module) -> object:
    was_named, config = not isinstance(getattr(peft_config, "target_modules", None), str), proceed()
    if not (was_named or isinstance(config.target_modules, str)):
        config.target_modules = {path for path in config.target_modules if _is_adaptable(config, model, path)}
    return config


PATCH = Patch(
    module=__name__,
    symptom='target_modules="all-linear" fails on DeepSeek-V4, and on models with Mamba layers such as Nemotron',
    fixed_in="peft<0.16",  # Those releases accept Mamba's layers, and cannot load DeepSeek-V4.
    uses=("peft.tuners.tuners_utils:_check_lora_target_modules_mamba",),
    landed=("peft.tuners.tuners_utils:_is_adaptable_linear",),
    hooks=(Hook("peft.tuners.tuners_utils:_maybe_include_all_linear_layers", _all_linear),),
)
