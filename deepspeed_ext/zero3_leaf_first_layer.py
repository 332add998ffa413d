"""A ZeRO-3 leaf module trains even if none of its inputs needs a gradient, as after frozen embeddings.

DeepSpeed reduces a leaf's gradients once its inputs' gradients are ready. If no input needs one, that happens before
the leaf's backward pass.
"""

from typing import Any

import torch

from quantshard.engines.zero3 import engine as zero3
from quantshard.patching import Patch, after


def _hook_leaf_modules(self: Any) -> None:
    for leaf in self.leaf_parameters:
        self._leaf_module_hooks.append(leaf.register_forward_pre_hook(_require_gradient, prepend=True))


def _require_gradient(leaf: torch.nn.Module, args: tuple[object, ...]) -> tuple[object, ...] | None:
    """Makes the first float input require a gradient, if none does. It is cloned, so in-place changes still work."""
    floats = {
        index: each for index, each in enumerate(args) if isinstance(each, torch.Tensor) and each.is_floating_point()
    }
    if not (floats and torch.is_grad_enabled()) or any(each.requires_grad for each in floats.values()):
        return None
    first = min(floats)
    return (*args[:first], floats[first].detach().requires_grad_().clone(), *args[first + 1 :])


PATCH = Patch(
    module=__name__,
    symptom='With LoRA and frozen embeddings, ZeRO-3\'s leaf modules fail in backward ("size of tensor a (0)")',
    links=("deepspeedai/DeepSpeed#5008",),
    landed=(f"{zero3.OPTIMIZER}._require_leaf_input_grad",),
    hooks=(after(f"{zero3.OPTIMIZER}.create_reduce_and_remove_grad_hooks", _hook_leaf_modules),),
)
