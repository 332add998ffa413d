"""Runs Llama 4's experts where each is a module of `PackedLinear`s, with adapters that target the fused stacks."""

import functools

from torch import Tensor, nn

from quantshard.nn.moe import llama4
from quantshard.nn.moe.experts import terms_on


def use_expert_list(experts: nn.ModuleList) -> None:
    """Give the list a forward pass that skips unrouted tokens, and the shapes of the 16-bit model's stacks."""
    experts.forward = functools.partial(llama4.by_expert, functools.partial(_run, experts), count=len(experts))
    first, count = experts[0].down_proj, len(experts)
    experts.compute_dtype = first.weight.dtype
    hidden, inner = first.out_features, first.in_features
    experts.fused_shapes = {"gate_up_proj": (count, hidden, 2 * inner), "down_proj": (count, inner, hidden)}


def _run(experts: nn.ModuleList, index: int, rows: Tensor) -> Tensor:
    expert, (first, second) = experts[index], (terms_on(experts, name) for name in experts.fused_shapes)
    if not (first or second):
        return expert(rows)
    gate, up = expert.gate_proj(rows), expert.up_proj(rows)
    for term in first:
        for_gate, for_up = term.by_expert[index].product(rows).chunk(2, dim=-1)
        gate, up = gate + for_gate, up + for_up
    inner = expert.activation_fn(gate) * up
    return sum((term.by_expert[index].product(inner) for term in second), expert.down_proj(inner))
