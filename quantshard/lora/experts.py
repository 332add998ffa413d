"""LoRA on quantized experts. peft would add `B @ A` to the stack; here it becomes a term of the frozen matmul.

The wrapper, its parameters and so the saved adapter stay peft's own.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from quantshard import errors, log
from quantshard.engines import units
from quantshard.engines.zero3 import param_wrappers
from quantshard.formats import Decoder
from quantshard.lora.linears import setting_that_rewrites_weights
from quantshard.nn import LowRankTerm, quantized_weights
from quantshard.nn.moe.experts import active_terms
from quantshard.patching import Hook, Proceed, patcher, scope

_STACKS = 'target_parameters=["experts.gate_up_proj", "experts.down_proj"]'


def _stacks(module: nn.Module) -> dict[str, Decoder]:
    """The decoders of the module's quantized stacks, by name."""
    return {each.name: each.decoder for each in quantized_weights(module, recurse=False) if each.is_stack}


def _shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """The shapes of the stacks that an adapter can target. A list of experts has those of the 16-bit model."""
    return vars(module).get("fused_shapes") or {name: stack.shape for name, stack in _stacks(module).items()}


def _stand_in(module: nn.Module, name: str) -> Tensor:
    """A tensor with what peft reads of the 16-bit parameter: its shape, dtype and device."""
    dtype, first = getattr(_stacks(module).get(name), "dtype", None), next(module.parameters(), None)
    zero = torch.zeros((), dtype=dtype or module.compute_dtype, device=None if first is None else first.device)
    return zero.expand(_shapes(module)[name])


def term_of(wrapper: Any, adapter: str) -> LowRankTerm:
    """A `ParamWrapper`'s update, oriented as its stack is. peft keeps all experts' factors in two matrices."""
    first, second = wrapper.lora_A[adapter], wrapper.lora_B[adapter]
    if hasattr(first, "_fsdp_wrapped_module"):
        raise errors.UnsupportedSetupError(
            "FSDP1 has made units of the adapters on experts, which are never called, and so never gathered. Use "
            "FSDP2 or ZeRO-3, or target linear layers only."
        )
    down = first.weight.unflatten(0, (wrapper.num_experts, -1))
    up = second.weight.unflatten(1, (-1, wrapper.num_experts)).movedim(2, 0)
    factors = (up, down) if vars(wrapper).get("_did_swap_in_out_features") else (down.mT, up.mT)
    return LowRankTerm(*factors, wrapper.scaling[adapter], adapter)


class _BesidePackedStack:
    """A mixin for peft's `ParamWrapper` around a quantized stack."""

    def get_param(self: Any) -> Tensor:
        return _stand_in(self.get_base_layer(), self.parameter_name)

    @contextmanager
    def _activate_lora(self: Any, active_adapters: list[str]) -> Iterator[None]:
        place = self.get_base_layer(), self.parameter_name
        terms = [(*place, term_of(self, name)) for name in active_adapters if name in self.lora_A]
        with scope.setting(active_terms, [*active_terms.get(), *terms]):
            yield

    def forward(self, *args: object, **kwargs: object) -> object:
        run = super().forward  # type: ignore[misc]
        return (torch.compiler.disable(run) if torch.compiler.is_compiling() else run)(*args, **kwargs)

    def __reduce__(self: Any) -> tuple[object, ...]:
        return _new_wrapper, (type(self).__bases__[-1],), self.__getstate__()

    def merge(self, *args: object, **kwargs: object) -> NoReturn:
        raise errors.UnsupportedSetupError(
            "An adapter cannot be merged into quantized experts. Save it, and use `quantshard merge BASE ADAPTER OUT`."
        )


def _new_wrapper(base: type) -> object:
    """For unpickling, since the mixed class has no importable name."""
    return object.__new__(patcher.combined(_BesidePackedStack, base))


def _wrap_parameter(
    proceed: Proceed, self: nn.Module, base_layer: Any, parameter_name: str, config: object = None
) -> None:
    module = base_layer.get_base_layer() if hasattr(base_layer, "get_base_layer") else base_layer
    if parameter_name in _shapes(module):
        if setting := config and setting_that_rewrites_weights(config):
            raise errors.UnsupportedSetupError(
                f"{setting} reads or rewrites the experts, which stay packed. Use LoRA's default initialisation."
            )
        patcher.mix_in(self, _BesidePackedStack)
        module.has_adapters = True
    proceed()


def _inject_parameters(proceed: Proceed, model: nn.Module) -> object:
    """Let `target_parameters` find, on a list of experts, the stacks that the 16-bit model has in its place."""
    with ExitStack() as stack:
        for module in model.modules():
            if shapes := vars(module).get("fused_shapes"):
                named = [(name, _stand_in(module, name)) for name in shapes]

                def with_stacks(own: Proceed, *args: object, named: Any = named, **options: object) -> object:
                    return own(*args, **options) if options.get("recurse", True) else iter(named)

                stack.enter_context(patcher.wrapping(module, "named_parameters", with_stacks))
        return proceed()


def _all_linear(proceed: Proceed, peft_config: Any, model: nn.Module) -> object:
    """Leave Llama 4's router out of "all-linear". It is a linear layer by class, but returns a pair."""
    was_named, config = not isinstance(getattr(peft_config, "target_modules", None), str), proceed()
    if not (was_named or isinstance(config.target_modules, str)) and any(map(_shapes, model.modules())):
        config.target_modules -= {
            path for path, each in model.named_modules() if type(each).__name__ == "Llama4Router"
        }
    return config


def _inject_adapter(proceed: Proceed, self: Any, model: nn.Module, adapter_name: str) -> object:
    """Tell the user if `target_modules` missed the experts, or gave each its own adapter. peft does not say."""
    if not (experts := list(filter(_shapes, model.modules()))):
        return proceed()
    asked = getattr(self.peft_config[adapter_name], "target_modules", None) or ()
    is_meant = asked == "all-linear" or "down_proj" in asked
    result = proceed()
    if any(units.is_adapted(module) for each in experts for module in each.modules()):
        log.warn_once(
            "each of these experts is a module, and gets an adapter of its own, which the 16-bit model cannot load. "
            f"For one that it can, name only attention's layers in target_modules, and set {_STACKS}."
        )
    elif is_meant and not any(isinstance(module, _BesidePackedStack) for module in model.modules()):
        log.logger.info(
            "quantshard: this model's experts get no adapter from target_modules. To adapt them, set %s.", _STACKS
        )
    return result


HOOKS = (
    Hook("peft.tuners.tuners_utils:_maybe_include_all_linear_layers", _all_linear, "peft"),
    Hook("peft.tuners.tuners_utils:BaseTuner.inject_adapter", _inject_adapter, "peft"),
    Hook("peft.tuners.lora.layer:ParamWrapper.__init__", _wrap_parameter, "peft>=0.17"),
    Hook("peft.tuners.tuners_utils:BaseTuner._inject_parameters", _inject_parameters, "peft>=0.18"),
    param_wrappers.HOOK,
)
