"""An adapter that cannot be trained in this set-up is refused early, and the error names a set-up that works."""

from typing import Any

from torch import nn

from quantshard.engines.fsdp import fsdp1, fsdp2
from quantshard.engines.zero3 import engine as zero3, partitions
from quantshard.errors import UnsupportedSetupError
from quantshard.formats import has_packed
from quantshard.patching import Patch, after, before, requirements

_ADALORA = "peft.tuners.adalora.model:AdaLoraModel"
_NO_ADALORA = "AdaLoRA reads whole adapters, which FSDP has sharded. Use LoRA, or ZeRO-3."


def _is_a(module: nn.Module, name: str) -> bool:
    """`isinstance` by the name of a class, so that peft need not be imported."""
    return any(each.__name__ == name for each in type(module).__mro__)


def _check_cpt(modules: list[nn.Module]) -> None:
    """Refuse CPT under FSDP1 or FSDP2. It replaces its weight in each forward pass, which FSDP never sees."""
    encoders = (each for module in modules for each in module.modules() if _is_a(each, "CPTEmbedding"))
    if not all(each.config.inference_mode for each in encoders):
        raise UnsupportedSetupError("CPT rewrites its own weights, so under FSDP it would train nothing. Use ZeRO-3.")


def _check_fsdp1_unit(state: Any, fully_sharded_module: nn.Module) -> None:
    """Refuse a unit with an adapter on a parameter, or one that FSDP1 cannot flatten as it is partly frozen."""
    _check_cpt([module := fully_sharded_module])
    own = {parameter for _, _, parameter in fsdp1.own_slots(state, module)}
    if any(_is_a(each, "ParamWrapper") and each.get_param() in own for each in module.modules()):
        raise UnsupportedSetupError(
            "FSDP1 cannot train an adapter on a parameter, such as a stack of experts or a router. Use FSDP2 or "
            "ZeRO-3, or target linear layers only."
        )
    trained = [name for name, parameter in module.named_parameters() if parameter in own and parameter.requires_grad]
    if 0 < len(trained) < len(own) and not state._use_orig_params:
        if any(_is_a(each, "AdaLoraLayer") for each in module.modules()):
            raise UnsupportedSetupError(_NO_ADALORA)
        raise UnsupportedSetupError(
            f"FSDP1 cannot train {trained[0]}, which shares a unit with frozen parameters (it needs uniform "
            "`requires_grad`). Set use_orig_params=True, or use FSDP2 or ZeRO-3."
        )


def _check_fsdp1_cast(self: Any) -> None:
    """Refuse DoRA in a unit that FSDP1's mixed precision casts. `self` is the unit's `FlatParamHandle`."""
    if fsdp1.is_cast(self) and any(_is_a(each, "DoraLinearLayer") for _, each, _ in self.flat_param._param_infos):
        raise UnsupportedSetupError(
            "DoRA fails under FSDP1's mixed precision, which Trainer turns on for a 4-bit model. Use FSDP2 or ZeRO-3."
        )


def _check_adalora_forward(self: nn.Module) -> None:
    """Refuse to train AdaLoRA under FSDP. Its loss reads the adapters after they have been resharded."""
    if self.training and (
        any(hasattr(each, "_fsdp_wrapped_module") for each in self.modules())
        or any(fsdp2.is_dtensor(each) for each in self.parameters() if each.requires_grad)
    ):
        raise UnsupportedSetupError(_NO_ADALORA)


def _check_adalora_pruning(self: nn.Module) -> None:
    """Refuse to prune a sharded AdaLoRA.

    Under ZeRO-3 the gradients are gone after the step, and a mask would not reach the optimizer's own copy.
    """
    if any(partitions.is_partitioned(each) or fsdp2.is_dtensor(each) for each in self.parameters()):
        raise UnsupportedSetupError(
            "AdaLoRA's update_and_allocate cannot prune an adapter that ZeRO-3 or FSDP has sharded. Use LoRA, with a "
            "rank_pattern if layers should differ."
        )


def _check_zero3_dtypes(self: Any, model: nn.Module) -> None:
    """Refuse VeRA if DeepSpeed has cast its vectors, which are parameters, but not its projections."""
    autocasts = getattr(self, "torch_autocast_enabled", bool)()
    for layer in (each for each in model.modules() if not autocasts and _is_a(each, "VeraLayer")):
        if any(layer.vera_A[name].dtype != vector.dtype for name, vector in layer.vera_lambda_d.items()):
            raise UnsupportedSetupError(
                "DeepSpeed casts VeRA's vectors to 16 bits, but not its float32 projections. Pass "
                "autocast_adapter_dtype=False to get_peft_model, or use FSDP2."
            )


def _check_modules_to_save(self: Any, model: nn.Module, adapter_name: str) -> None:
    """Refuse a quantized layer in `modules_to_save`. Its copy gets no gradient, and would be saved as bytes."""
    config = self.peft_config[adapter_name]
    names = () if config.inference_mode else tuple(getattr(config, "modules_to_save", None) or ())
    for path, module in model.named_modules() if names else ():
        if path.endswith(names) and has_packed(module):
            raise UnsupportedSetupError(
                f"{path} is quantized, so it cannot be trained as one of modules_to_save. Leave it in 16 bits "
                "(with bitsandbytes, name it in llm_int8_skip_modules and load the 16-bit model), or give it a LoRA."
            )


PATCH = Patch(
    module=__name__,
    symptom="Some adapters fail under an engine with errors that name no cause, or silently train nothing",
    links=("huggingface/peft#2916",),
    proposed_to="peft",
    hooks=(
        before("peft.tuners.tuners_utils:BaseTuner.inject_adapter", _check_modules_to_save),
        before(f"{_ADALORA}.forward", _check_adalora_forward),
        before(f"{_ADALORA}.update_and_allocate", _check_adalora_pruning),
        before(fsdp1.UNIT, _check_fsdp1_unit),
        before(fsdp1.START_UNIT, _check_fsdp1_cast),
        before(fsdp2.UNIT, _check_cpt, requirements.FSDP2_TORCH),
        after(zero3.CONFIGURE_MODEL, _check_zero3_dtypes, beside="keep_packed_bytes"),
    ),
)
