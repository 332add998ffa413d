"""Skips the rows that Llama 4 does not route to an expert.

Llama 4 gives every token to every expert, as zeros where it is not routed there. Such a row yields zeros, and so does
its gradient, since the gate and the up projection are both zero.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from quantshard import ranges
from quantshard.nn.moe.dispatch import Dispatch

STACKS = {"gate_up_proj", "down_proj"}
_ROW_STEP = 128


def takes_all_tokens(module: nn.Module) -> bool:
    """Whether these are Llama 4's fused experts."""
    return type(module).__name__ == "Llama4TextExperts"


def is_expert_list(module: nn.Module) -> bool:
    """Whether these are Llama 4's experts as modules, which transformers builds for some quantized checkpoints."""
    return type(module).__name__ == "SequentialLlama4TextExperts"


def on_routed_tokens(run: Callable[[Sequence[int], Tensor], Tensor], hidden: Tensor, count: int) -> Tensor:
    """Run fused experts on `hidden`, (count * tokens, width), without most of its zero rows.

    `run` gets the experts that have tokens, and equally many rows for each of them.
    """
    is_routed = hidden.view(count, -1, hidden.shape[-1]).any(-1)
    sizes, length = is_routed.sum(1).tolist(), is_routed.shape[1]
    busy = [expert for expert, size in enumerate(sizes) if size] or [0]  # An adapter must get its gradient.
    width = ranges.ceil_div(max(1, *sizes), _ROW_STEP) * _ROW_STEP
    experts = torch.tensor(busy, device=hidden.device)
    tokens = is_routed[experts].byte().argsort(dim=1, descending=True, stable=True)[:, :width].sort().values
    rows = (tokens + length * experts[:, None]).flatten()
    output = run(busy, hidden[rows])
    return output.new_zeros(hidden.shape).index_copy_(0, rows, output)


def on_other_ranks(
    dispatch: Dispatch, run: Callable[[Sequence[int], Tensor], Tensor], hidden: Tensor, count: int
) -> Tensor:
    """Like `on_routed_tokens`, but each row is sent to the rank that has its expert. `run` gets one at a time."""
    rows = hidden.any(-1).nonzero()
    experts, weights = rows // (len(hidden) // count), hidden.new_ones(rows.shape)  # The rows are already weighted.
    output = dispatch(functools.partial(_on_received_rows, run), hidden[rows[:, 0]], experts, weights)
    return output.new_zeros(hidden.shape).index_copy_(0, rows[:, 0], output)


def _on_received_rows(
    run: Callable[[Sequence[int], Tensor], Tensor], rows: Tensor, experts: Tensor, weights: Tensor
) -> Tensor:
    in_order, order = experts[:, 0].sort(stable=True)
    busy, sizes = torch.stack(in_order.unique_consecutive(return_counts=True)).tolist()
    output = torch.cat([run([expert], own) for expert, own in zip(busy, rows[order].split(sizes), strict=True)])
    return torch.empty_like(output).index_copy_(0, order, output)


def by_expert(run: Callable[[int, Tensor], Tensor], hidden_states: Tensor, count: int) -> Tensor:
    """Run a list of experts on `hidden_states`, (count * tokens, width), without its zero rows.

    `run` gets every expert, even one without rows, because all ranks must call the same modules.
    """
    is_routed = hidden_states.any(-1)
    rows, sizes = is_routed.nonzero()[:, 0], is_routed.view(count, -1).sum(1).tolist()
    output = torch.cat([run(expert, own) for expert, own in enumerate(hidden_states[rows].split(sizes))])
    return hidden_states.new_zeros(hidden_states.shape).index_copy_(0, rows, output.to(hidden_states.dtype))
