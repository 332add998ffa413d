"""Llama 4 gives every token to every expert, as zeros where it is not routed there.

Such a row yields zeros, and so does its gradient, since the gate and the up projection are both zero. It is left out.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from quantshard import ranges

STACKS = {"gate_up_proj", "down_proj"}
_ROW_STEP = 128


def takes_all_tokens(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def is_expert_list(module: nn.Module) -> bool:
    """transformers puts one in the place of the fused experts, for a checkpoint in compressed-tensors."""
    return type(module).__name__ == "SequentialLlama4TextExperts"


def on_routed_tokens(run: Callable[[Sequence[int], Tensor], Tensor], hidden: Tensor, count: int) -> Tensor:
    """`run` gets the experts that have tokens, and equally many rows for each."""
    is_routed = hidden.view(count, -1, hidden.shape[-1]).any(-1)
    sizes, length = is_routed.sum(1).tolist(), is_routed.shape[1]
    busy = [expert for expert, size in enumerate(sizes) if size] or [0]  # An adapter must get its gradient.
    width = ranges.ceil_div(max(1, *sizes), _ROW_STEP) * _ROW_STEP
    experts = torch.tensor(busy, device=hidden.device)
    tokens = is_routed[experts].byte().argsort(dim=1, descending=True, stable=True)[:, :width].sort().values
    rows = (tokens + length * experts[:, None]).flatten()
    output = run(busy, hidden[rows])
    return output.new_zeros(hidden.shape).index_copy_(0, rows, output)


def by_expert(run: Callable[[int, Tensor], Tensor], hidden: Tensor, count: int) -> Tensor:
    """`run` gets each expert and its rows, even if it has none: every rank must call the same modules."""
    is_routed = hidden.any(-1)
    rows, sizes = is_routed.nonzero()[:, 0], is_routed.view(count, -1).sum(1).tolist()
    output = torch.cat([run(expert, own) for expert, own in enumerate(hidden[rows].split(sizes))])
    return hidden.new_zeros(hidden.shape).index_copy_(0, rows, output.to(hidden.dtype))
