"""Under an engine, weights in AWQ, GPTQ, FP8, NVFP4 and other formats stay packed, and are sharded."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from quantshard import errors
from quantshard.engines import units
from quantshard.engines.fsdp import common as fsdp, fsdp1, fsdp2
from quantshard.engines.zero3 import engine as zero3
from quantshard.formats import is_packed
from quantshard.loading import from_pretrained, stock_or_packed
from quantshard.lora import experts, linears
from quantshard.nn import quantized_weights
from quantshard.patching import Hook, Patch, Proceed, before, requirements
from quantshard.saving import checkpoint_keys, upstream_keys
from transformers_ext import _runtime_loader


def _stock_fp8_weights(*roots: nn.Module) -> list[nn.Parameter]:
    """The weights of transformers' own FP8 layers. If one is cast, its layer silently stops applying the scales."""
    layers = [module for root in roots for module in root.modules() if type(module).__name__.startswith("FP8")]
    return [each for layer in layers for each in layer.parameters(False) if each.dtype == torch.float8_e4m3fn]


def _refuse_cast(engine: str, way_out: str) -> None:
    raise errors.UnsupportedSetupError(
        f"{engine} would cast the FP8 weights of this model, which transformers loaded, and so drop their scales. "
        f"{way_out}, or load it with FineGrainedFP8Config(dequantize=True)."
    )


def _refuse_full_fine_tuning(*roots: nn.Module) -> None:
    """Makes backward raise if a model with packed experts has no adapter and nothing frozen.

    Without its kernels, transformers dequantizes MXFP4, so such a script would expect the experts to be trained. The
    error waits for the first backward pass, because a reference model is often left unfrozen too.
    """
    for root in roots:
        has_adapter = any(map(units.is_adapted, root.modules()))
        if not has_adapter and all(each.requires_grad or is_packed(each) for each in root.parameters()):
            for module in {each.module for each in quantized_weights(root) if each.is_stack and each.packing}:
                if _refuse_backward not in module._forward_hooks.values():
                    module.register_forward_hook(_refuse_backward)


def _refuse_backward(module: nn.Module, args: object, output: Tensor) -> None:
    """A forward hook that makes the backward pass through `module` raise."""

    def refuse(gradient: Tensor) -> None:
        name = quantized_weights(module)[0].format.name
        raise errors.UnsupportedSetupError(
            f"Nothing in this model is frozen, but its experts stay packed in {name}, and would not be trained. Add "
            "a LoRA, or load it with dequantize=True in the quantization config."
        )

    if output.requires_grad:
        output.register_hook(refuse)


def _check_fsdp1(module: nn.Module, auto_wrap_policy: object) -> None:
    _refuse_full_fine_tuning(*[module] if auto_wrap_policy else ())


def _check_fsdp2(modules: list[nn.Module], mp_policy: Any) -> None:
    _refuse_full_fine_tuning(*modules)
    if mp_policy.param_dtype is not None and _stock_fp8_weights(*modules):
        _refuse_cast("FSDP2's mixed precision", "Turn that off")


def _check_zero3(proceed: Proceed, model: nn.Module) -> None:
    weights = _stock_fp8_weights(model)
    _refuse_full_fine_tuning(model)
    proceed()
    if any(weight.element_size() > 1 for weight in weights):
        _refuse_cast("This DeepSpeed", "Upgrade it")


def _except_for_bitsandbytes(hook: Hook) -> Hook:
    """Limits a hook that starts a sharded load to the other formats. Any other hook is returned unchanged.

    bitsandbytes models are left to the loader's own patches, and to transformers once their diffs have landed. The
    exception is a load inside `quantshard.load_shares`, which transformers knows nothing about.
    """

    @functools.wraps(hook.wrapper)
    def wrapper(proceed: Proceed, self: Any, **arguments: object) -> object:
        is_left_to_others = self.quantization_config.quant_method == "bitsandbytes" and not fsdp.chosen_group.get()
        return proceed() if is_left_to_others else hook.wrapper(proceed, self=self, **arguments)

    starts_a_load = hook.target == from_pretrained.PREPROCESS and hook not in from_pretrained.RENDEZVOUS_HOOKS
    return replace(hook, wrapper=wrapper) if starts_a_load else hook


PATCH = Patch(
    module=__name__,
    symptom="Models in AWQ, GPTQ, FP8, NVFP4 and other formats are whole on every rank, decoded to 16 bits, or fail",
    links=("huggingface/transformers#30770", "huggingface/transformers#41516", "vllm-project/compressed-tensors#437"),
    needs=("transformers>=5", "accelerate"),
    uses=("transformers.core_model_loading:rename_source_key",),
    requires=("save_gathered_model", "fsdp2_sync_new_weights"),
    extends=("zero3_partition_on_load", "fsdp_shard_on_load"),
    proposed_to="transformers",
    hooks=(
        *map(_except_for_bitsandbytes, _runtime_loader.HOOKS),
        *stock_or_packed.HOOKS,
        *upstream_keys.HOOKS,
        *checkpoint_keys.HOOKS,
        *linears.HOOKS,
        *experts.HOOKS,
        before(fsdp1.WRAPPER, _check_fsdp1),
        before(fsdp2.UNIT, _check_fsdp2, requirements.FSDP2_TORCH),
        Hook(zero3.CONFIGURE_MODEL, _check_zero3, beside="zero3_partition_on_load"),
    ),
)
