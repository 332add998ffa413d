"""Says whether the fused operation may bypass the modules inside a LoRA layer, which it may not if they have hooks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

_GLOBAL_HOOKS = [
    getattr(all_modules, f"_global_{kind}_hooks") for kind in ("forward_pre", "forward", "backward_pre", "backward")
]
_MOST_CHANGES = 64


def may_bypass(layer: nn.Module, parts: list[nn.Module], input: Tensor) -> bool:
    """Whether `layer` need not call its `parts`. A recomputation gets the answer that its forward pass got.

    Checkpointing needs both to save the same tensors, but hooks may have come or gone in between. So the layer keeps
    each change of the answer, with the sequence number of the first autograd node that it holds for.
    """
    changes: list[tuple[int, bool]] = vars(layer).setdefault("_bypass_changes", [])
    if changes and (node := torch._C._current_autograd_node()) is not None:
        if not changes[1:]:
            return changes[0][1]
        # The node that asks for a recomputation was made in the forward pass of the same block.
        return next((answer for first, answer in reversed(changes) if first <= node._sequence_nr()), changes[0][1])
    answer = _are_bare(parts, input)
    if not changes or changes[-1][1] != answer:
        # A reentrant checkpoint makes its node first, and then runs the block without gradients.
        first = torch._C._autograd._get_sequence_nr() - (not torch.is_grad_enabled())
        changes[:] = *changes[1 - _MOST_CHANGES :], (first, answer)
    return answer


def _are_bare(modules: list[nn.Module], input: Tensor) -> bool:
    """Whether calling these modules would only run their classes' `forward`.

    A hook of ours may have an `is_idle` function, which says that the fused operation does not need it just now.
    """
    for state in map(vars, modules):
        if state["_backward_hooks"] or state["_backward_pre_hooks"]:
            return False
        if "forward" in state and not _only_moves_input(state, input):
            return False
        for hook in (*state["_forward_pre_hooks"].values(), *state["_forward_hooks"].values()):
            if not (hasattr(hook, "is_idle") and hook.is_idle()):
                return False
    return not any(_GLOBAL_HOOKS)


def _only_moves_input(state: Mapping[str, Any], input: Tensor) -> bool:
    """Whether a module's own `forward` is that of a `device_map`, which would move `input` to where it already is."""
    hook: Any = state.get("_hf_hook")
    wrapper, wrapped = getattr(state["forward"], "func", None), state.get("_old_forward")
    return (
        type(hook).__name__ == "AlignDevicesHook"
        and getattr(wrapper, "__module__", "") == "accelerate.hooks"
        and getattr(wrapped, "__qualname__", "") in ("Linear4bit.forward", "Linear.forward", "Identity.forward")
        and not (hook.offload or hook.no_grad)
        and (hook.execution_device is None or torch.device(hook.execution_device) == input.device)
    )
