"""Runs a rank's own experts from the shards that its engine holds.

The engine keeps its parameters, cut as usual, so its checkpoints are the same whether it gathers them or not. Its cut
need not fall between experts, and a fused stack has all its scales at the end. A rank copies what it lacks, once.
"""

import functools
from collections.abc import Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from quantshard import ranges
from quantshard.distributed import Window, as_bytes
from quantshard.engines.experts import rules
from quantshard.formats import Decoder
from quantshard.nn import QuantizedWeight
from quantshard.nn.moe.dispatch import Dispatch, OwnStack

Slot = tuple[nn.Module, str]
"""A parameter, as the module that owns it and its name there."""


class ExpertShards(Protocol):
    """An engine's shards of one model's stacks."""

    group: dist.ProcessGroup
    """The ranks among which the stacks are sharded."""
    replicas: dist.ProcessGroup | None
    """Under hybrid sharding, the ranks that have the same shards as this one."""

    def sharded_experts(self, model: nn.Module) -> list[nn.Module]:
        """The modules whose quantized stacks the engine shards among several ranks."""

    def obstacle(self, slots: Sequence[Slot]) -> str | None:
        """Why the engine must gather these parameters, or None."""

    def shard(self, slot: Slot) -> Tensor:
        """This rank's shard of a parameter, padding included."""

    def is_gathered(self, slot: Slot) -> bool:
        """Whether this rank has all of the parameter at the moment."""

    def runs_gathered(self, module: nn.Module) -> bool:
        """Whether this pass through a module of experts should use its gathered stacks, and send no token."""

    def stop_gathering(self, slots: Sequence[Slot]) -> None:
        """Leave these parameters sharded when a forward or backward pass gathers the others."""


def slots_of(module: nn.Module) -> list[Slot]:
    """The module's stacks, and those of their scales that the engine holds as parameters."""
    stacks = rules.stacks_of(module)
    scales = (each.select(range(1)).scales for each in stacks)
    buffers = (each.in_engine for each in scales if each and each.in_engine)
    return [*((module, each.name) for each in stacks), *((each, "words") for each in buffers)]


@torch.inference_mode(False)
def dispatch_tokens(module: nn.Module, shards: ExpertShards) -> None:
    """Make the module run only this rank's experts, and send tokens to the others."""
    stacks = rules.stacks_of(module)
    largest = max(stacks, key=lambda each: each.decoder.nbytes)
    count, shard = largest.decoder.shape[0], shards.shard((module, largest.name))
    codes = max(largest.select(range(count)).spans, key=len)
    owned = rules.owned_experts(count, codes, shard.nbytes, shards.group.size())
    module.token_dispatch = Dispatch(
        shards.group,
        shard.device,
        owned,
        lambda experts: [_own_stack(each, experts, shards) for each in stacks],
        lambda: not shards.runs_gathered(module),
    )


def forget_copies(model: nn.Module) -> None:
    """Have the ranks copy their experts' missing bytes again, since the stacks may have changed. All ranks call it."""
    for module in model.modules():
        if dispatch := vars(module).get("token_dispatch"):
            dispatch.forget_stacks()


@torch.inference_mode(False)
def most(count: int, groups: Sequence[dist.ProcessGroup], device: torch.device) -> int:
    """The largest of the ranks' counts."""
    value = torch.tensor(int(count), device=device)
    for group in groups:
        dist.all_reduce(value, dist.ReduceOp.MAX, group)
    return int(value)


def _own_stack(stack: QuantizedWeight, owned: Sequence[range], shards: ExpertShards) -> OwnStack:
    """This rank's experts of a stack. All ranks call this."""
    select, shard = functools.cache(stack.select), functools.partial(shards.shard, (stack.module, stack.name))
    selections = [stack.select(experts) for experts in owned]
    scales, codes = selections[0].scales, Window(shard, [each.spans for each in selections], shards.group)
    if buffer := scales and scales.in_engine:
        words = functools.partial(shards.shard, (buffer, "words"))
        sharded_scales = Window(words, [[each.scale_span] for each in selections], shards.group)

    def read(experts: range) -> tuple[Decoder, list[Tensor]]:
        decoder, spans, _, scale_span = select(experts)
        pieces = codes.read(spans)
        if buffer:
            pieces += sharded_scales.read([scale_span])
        elif scales:
            pieces.append(as_bytes(scales.tensor)[ranges.within(scale_span, 0)])
        return decoder, pieces

    own = OwnStack(*stack)
    own.experts, own.shard, own.read = owned[shards.group.rank()], shard, read
    return own
