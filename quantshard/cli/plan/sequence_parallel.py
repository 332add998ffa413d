"""Sequence parallelism, in which the ranks of a group each take a part of the same texts.

Under ZeRO-3 this is DeepSpeed's Ulysses: for attention, the ranks trade their tokens for a part of the heads.
Under FSDP2 it is torch's context parallelism: each rank's queries visit the keys and values of all ranks.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantshard.cli.plan.meta_device import fused_attention
from quantshard.cli.plan.setup import Setup
from quantshard.errors import CommandError


class _Heads(NamedTuple):
    query: int
    key_value: int
    size: int


def _text_config(model: Any) -> Any:
    return getattr(model.config, "text_config", None) or model.config


def _heads(model: Any) -> _Heads:
    config = _text_config(model)
    count = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // count
    return _Heads(count, getattr(config, "num_key_value_heads", None) or count, size)


def check(model: Any, setup: Setup) -> None:
    """Refuse a set-up that the libraries would refuse, or in which they would compute another attention."""
    size, engine, config = setup.job.sequence_parallel, setup.cluster.engine, _text_config(model)
    if size == 1:
        return
    if engine == "fsdp1":
        raise CommandError("--sequence-parallel needs --engine zero3 or fsdp2")
    if setup.cluster.gpus % size:
        raise CommandError(f"--gpus must be a multiple of --sequence-parallel, {size}")
    # Both kinds drop the attention mask, and pass no recurrent state from one rank to the next.
    if not getattr(model, "supports_context_parallel", False) or config._attn_implementation != "sdpa":
        raise CommandError(
            "--sequence-parallel needs full causal attention through SDPA in every layer, and transformers does not "
            f"say that {type(model).__name__} has it. Try --activation-offloading."
        )
    if engine == "zero3":
        if not getattr(config, "num_key_value_heads", None) or getattr(config, "kv_lora_rank", None):
            raise CommandError(f"Ulysses cannot split the heads of {type(model).__name__}; try --engine fsdp2")
        heads = _heads(model)
        if heads.query % size or (heads.key_value % size and size % heads.key_value):
            raise CommandError(
                f"Ulysses cannot split {heads.query} attention heads with {heads.key_value} key-value heads among "
                f"{size} ranks; choose another --sequence-parallel, or --engine fsdp2"
            )


def received_bytes(model: Any, setup: Setup, layers: int, itemsize: int) -> float:
    """The bytes that a rank receives for attention in a step."""
    job, heads, size = setup.job, _heads(model), setup.job.sequence_parallel
    one_head, passes = layers * job.tokens * heads.size * itemsize, 2 + job.checkpointing
    if setup.cluster.engine == "zero3":  # Queries, keys, values and the output.
        return passes * one_head * 2 * (heads.query + max(heads.key_value, size)) * (size - 1) / size
    # The gradients of the keys and values go once round the ring, in float32.
    return one_head * 2 * heads.key_value * (passes * (size - 1) + size * 4 / itemsize)


class Attention(NamedTuple):
    """Allocates what attention does on one of `size` ranks. Its inputs have this rank's tokens, and all heads."""

    engine: str
    size: int

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *args: object, **options: object) -> Tensor:
        if self.engine == "fsdp2":
            return _Ring.apply(fused_attention(query, key, value), query.nbytes, key.nbytes + value.nbytes, self.size)
        # Each exchange makes a copy. With more ranks than key-value heads, each rank gets one whole head.
        copies = max(1, self.size // key.shape[1])
        key, value = (each.repeat(1, copies, 1, 1) for each in (key, value))
        return fused_attention(query.clone(), key, value).clone()


class _Ring(torch.autograd.Function):
    """The temporaries of context parallelism: all ranks' keys and values, and the sums, which are in float32."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, query_bytes: int, key_value_bytes: int, size: int) -> Tensor:
        _temporaries = output.new_empty(size * key_value_bytes + 8 * query_bytes, dtype=torch.uint8)
        ctx.backward_bytes = (size + 8) * key_value_bytes + 6 * query_bytes
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _temporaries = gradient.new_empty(ctx.backward_bytes, dtype=torch.uint8)
        return gradient, None, None, None
