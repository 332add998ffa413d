"""Runs Llama 4's experts where each is a module of packed linear layers, with adapters for the fused stacks too."""

import functools

from torch import Tensor, nn

from quantshard.core import llama4
from quantshard.core.experts import terms_on


def use_expert_list(experts: nn.ModuleList) -> None:
    experts.forward = functools.partial(_forward, experts)
    first, count = experts[0].down_proj, len(experts)
    experts.compute_dtype = getattr(first, "compute_dtype", first.weight.dtype)
    hidden, inner = first.out_features, first.in_features
    experts.fused_shapes = {"gate_up_proj": (count, hidden, 2 * inner), "down_proj": (count, inner, hidden)}


def _forward(experts: nn.ModuleList, hidden_states: Tensor) -> Tensor:
    return llama4.by_expert(functools.partial(_run, experts), hidden_states, len(experts))


def _run(experts: nn.ModuleList, index: int, rows: Tensor) -> Tensor:
    expert, (first, second) = experts[index], (terms_on(experts, name) for name in experts.fused_shapes)
    if not (first or second):
        return expert(rows)
    gate, up = expert.gate_proj(rows), expert.up_proj(rows)
    for term in first:
        for_gate, for_up = term.of_expert(index, rows).chunk(2, dim=-1)
        gate, up = gate + for_gate, up + for_up
    inner = expert.activation_fn(gate) * up
    return sum((term.of_expert(index, inner) for term in second), expert.down_proj(inner))
