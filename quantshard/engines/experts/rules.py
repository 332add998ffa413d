"""The rules of expert parallelism, as pure functions. Both the engines and `quantshard plan` call them."""

import inspect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from quantshard import ranges
from quantshard.architectures import is_transposed
from quantshard.engines import units
from quantshard.nn import QuantizedWeight, quantized_weights
from quantshard.nn.moe import llama4
from quantshard.patching import requirements

OFFLOADED = "parameters are offloaded"
IN_SUBGROUPS = "ZeRO-3 gathers within groups of ranks, as with hpZ"
PERSISTENT = "they are below stage3_param_persistence_threshold"
FLATTENED = "FSDP1 shards a layer as one flat tensor"

_NAMES_OF_TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "top_k")
_USUAL_TOP_K = 8


class Traffic(NamedTuple):
    """The bytes that the busiest rank receives for the experts in one step, each way."""

    gathering: float
    dispatch: float

    @property
    def favours_dispatch(self) -> bool:
        return self.dispatch <= self.gathering


def stacks_of(module: nn.Module) -> list[QuantizedWeight]:
    """The module's own quantized stacks."""
    return [each for each in quantized_weights(module, recurse=False) if each.is_stack]


def expert_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that have quantized stacks."""
    return list(dict.fromkeys(each.module for each in quantized_weights(model) if each.is_stack))


def obstacle(model: nn.Module, modules: Sequence[nn.Module], ranks: int) -> str | None:
    """Why tokens cannot be sent to these modules' experts under any engine, or None."""
    if not requirements.is_installed("transformers>=5.23"):
        return "sending tokens needs transformers 5.23"
    every = set(modules)
    # ERNIE 4.5 VL has one for text and one for images, and skips the one for which a rank has no tokens.
    if any(len(every.intersection(layer.modules())) > 1 for layer in units.layers(model)):
        return "a layer has several modules of experts, of which ranks may call different ones"
    for module in modules:
        count = stacks_of(module)[0].decoder.shape[0]
        # transformers' interface for experts sets this attribute, and takes the tokens, their experts and weights.
        has_interface = hasattr(module, "has_gate") and len(inspect.signature(type(module).forward).parameters) == 4
        if not (has_interface or (llama4.takes_all_tokens(module) and len(stacks_of(module)) == 2)):
            return f"{type(module).__name__} does not use transformers' interface for experts"
        if count < ranks:
            return f"there are more ranks than experts ({count})"
    return None


def owned_experts(count: int, codes: range, shard_bytes: int, ranks: int) -> list[range]:
    """Each rank's experts: those whose codes are mostly in its shard, and at least one.

    `codes` has the bytes of the stack in which the codes of its `count` experts lie, in order.
    """
    bounds = [0]
    for rank in range(1, ranks):
        nearest = round(count * (rank * shard_bytes - codes.start) / len(codes))
        bounds.append(min(max(nearest, bounds[-1] + 1), count - (ranks - rank)))
    return [range(*pair) for pair in itertools.pairwise([*bounds, count])]


def top_k(model: nn.Module) -> int:
    """To how many experts a token goes. Only the estimate of the traffic depends on it."""
    holders = [each for module in model.modules() for each in (module, vars(module).get("config"))]
    values = (getattr(each, name, None) for name in _NAMES_OF_TOP_K for each in holders)
    return next((value for value in values if type(value) is int and value > 0), _USUAL_TOP_K)


def row_bytes(module: nn.Module) -> int:
    """The size of one token's input to the experts."""
    stack = stacks_of(module)[0]
    axis = 1 if is_transposed(module) != stack.name.startswith("down") else 2
    return int(stack.decoder.shape[axis] * (stack.decoder.dtype or module.compute_dtype).itemsize)


def traffic(modules: Sequence[nn.Module], stack_bytes: float, rows: int, ranks: int, passes: int = 3) -> Traffic:
    """The traffic with even routing, for stacks of `stack_bytes` in all, if each rank routes `rows` in each module.

    The stacks are gathered for the forward and for the backward pass. Rows go there and back in each of the `passes`,
    which are three with gradient checkpointing.
    """
    counts = [stacks_of(module)[0].decoder.shape[0] for module in modules]
    busiest = [ranges.ceil_div(count, ranks) * ranks / count for count in counts]
    sent = sum(rows * row_bytes(module) * (1 + factor) for module, factor in zip(modules, busiest, strict=True))
    return Traffic(*((ranks - 1) / ranks * each for each in (2 * stack_bytes, passes * sent)))
