"""Refuses the adapters that an engine cannot train, by name and before the first step. peft's classes go by name."""

from typing import Any, NoReturn

from torch import nn

from quantshard.engines.fsdp import fsdp1, fsdp2
from quantshard.engines.zero3 import partitions
from quantshard.errors import UnsupportedSetupError
from quantshard.formats import has_packed


def _is_a(module: nn.Module, name: str) -> bool:
    return any(each.__name__ == name for each in type(module).__mro__)


def _refuse_adalora_under_fsdp() -> NoReturn:
    raise UnsupportedSetupError("AdaLoRA reads whole adapters, which FSDP has sharded. Use LoRA, or ZeRO-3.")


def check_fsdp_unit(modules: list[nn.Module]) -> None:
    """For either version. CPT replaces its weight in each forward pass, which cuts it off from FSDP's buffer."""
    encoders = (each for module in modules for each in module.modules() if _is_a(each, "CPTEmbedding"))
    if not all(each.config.inference_mode for each in encoders):
        raise UnsupportedSetupError("CPT rewrites its own weights, so under FSDP it would train nothing. Use ZeRO-3.")


def check_fsdp1_unit(unit: Any, module: nn.Module) -> None:
    """For the parameters that are about to be flattened together."""
    own = {parameter for _, _, parameter in fsdp1.own_slots(unit, module)}
    if any(_is_a(each, "ParamWrapper") and each.get_param() in own for each in module.modules()):
        raise UnsupportedSetupError(
            "FSDP1 cannot train an adapter on a parameter, such as a stack of experts or a router. Use FSDP2 or "
            "ZeRO-3, or target linear layers only."
        )
    trained = [name for name, parameter in module.named_parameters() if parameter in own and parameter.requires_grad]
    if 0 < len(trained) < len(own) and not unit._use_orig_params:
        if any(_is_a(each, "AdaLoraLayer") for each in module.modules()):
            _refuse_adalora_under_fsdp()
        raise UnsupportedSetupError(
            f"FSDP1 cannot train {trained[0]}, which shares a unit with frozen parameters (it needs uniform "
            "`requires_grad`). Set use_orig_params=True, or use FSDP2 or ZeRO-3."
        )


def check_fsdp1_cast(modules: list[nn.Module]) -> None:
    """For those whose parameters FSDP1's mixed precision casts."""
    if any(_is_a(each, "DoraLinearLayer") for each in modules):
        raise UnsupportedSetupError(
            "DoRA fails under FSDP1's mixed precision, which Trainer turns on for a 4-bit model. Use FSDP2 or ZeRO-3."
        )


def check_adalora_forward(tuner: nn.Module) -> None:
    if tuner.training and any(hasattr(each, "_fsdp_wrapped_module") for each in tuner.modules()):
        _refuse_adalora_under_fsdp()
    if tuner.training and any(fsdp2.FSDP2.holds(each) for each in tuner.parameters() if each.requires_grad):
        _refuse_adalora_under_fsdp()


def check_adalora_pruning(tuner: nn.Module) -> None:
    """Under ZeRO-3 the gradients are gone after the step, and a mask would not reach the optimizer's own copy."""
    if any(partitions.is_partitioned(each) or fsdp2.FSDP2.holds(each) for each in tuner.parameters()):
        raise UnsupportedSetupError(
            "AdaLoRA's update_and_allocate cannot prune an adapter that ZeRO-3 or FSDP has sharded. Use LoRA, with a "
            "rank_pattern if layers should differ."
        )


def check_zero3_dtypes(model: nn.Module) -> None:
    """For a model that the engine has cast. It casts parameters, but VeRA's projections are buffers."""
    for layer in (each for each in model.modules() if _is_a(each, "VeraLayer")):
        if any(layer.vera_A[name].dtype != vector.dtype for name, vector in layer.vera_lambda_d.items()):
            raise UnsupportedSetupError(
                "DeepSpeed casts VeRA's vectors to 16 bits, but not its float32 projections. Pass "
                "autocast_adapter_dtype=False to get_peft_model, or use FSDP2."
            )


def check_modules_to_save(model: nn.Module, config: Any) -> None:
    """A copy of a quantized layer gets no gradient, and would be saved as packed bytes."""
    names = () if config.inference_mode else tuple(getattr(config, "modules_to_save", None) or ())
    for path, module in model.named_modules() if names else ():
        if path.endswith(names) and has_packed(module):
            raise UnsupportedSetupError(
                f"{path} is quantized, so it cannot be trained as one of modules_to_save. Leave it in 16 bits "
                "(with bitsandbytes, name it in llm_int8_skip_modules and load the 16-bit model), or give it a LoRA."
            )
