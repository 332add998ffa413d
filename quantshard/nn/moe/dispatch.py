"""Expert parallelism for one module of experts: each rank runs its own experts, on the tokens of all ranks.

transformers' `AllToAllEP` moves the tokens. The module's own forward pass then gets them with their global expert
numbers, so its biases and adapters keep their full shapes, and their gradients are reduced as any others are.
"""

import functools
import zlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from quantshard.formats import ALIGNMENT, Decoder
from quantshard.nn.moe.batches import known_sizes
from quantshard.nn.weights import QuantizedWeight
from quantshard.patching import Proceed, patcher, scope

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes tokens (tokens, width), their experts (tokens, k) and routing weights (tokens, k). Returns (tokens, width)."""

_MIN_PIECE_BYTES = 2**28


class OwnStack(QuantizedWeight):
    """A stack of which this rank can dequantize only its own experts. They keep their numbers."""

    experts: range
    shard: Callable[[], Tensor]
    read: Callable[[range], tuple[Decoder, list[Tensor]]]
    """For some of the rank's experts: a decoder, and the bytes that it needs, as tensors to be laid end to end."""

    @property
    def tensor(self) -> Tensor:
        return self.shard()  # Reading the parameter would make ZeRO-3 gather it.

    @property
    def held_experts(self) -> range:
        return self.experts

    def dequantizer(self, dtype: torch.dtype) -> Callable[[Sequence[int | None] | None], Tensor]:
        """It joins the bytes of one expert or of all, since each other number would compile a kernel of its own."""

        @functools.lru_cache(1)
        def joined(chosen: range) -> tuple[Decoder, Tensor]:
            decoder, pieces = self.read(chosen)
            return decoder, torch.cat(pieces) if pieces[1:] or pieces[0].data_ptr() % ALIGNMENT else pieces[0]

        def dequantize(experts: Any) -> Tensor:
            decoder, data = joined(range(experts[0], experts[0] + 1) if len(experts) == 1 else self.experts)
            return decoder.dequantize(data, dtype, experts)

        return dequantize


class Dispatch:
    """Sends each token to the ranks that own its experts, and brings the results back.

    Args:
        owned: Each rank's experts. They are consecutive, and no rank is without one.
        open_stacks: Given each rank's experts, returns this rank's part of each stack. All ranks call it together.
        is_needed: Whether this pass must dispatch. It need not while a script keeps the stacks gathered.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        owned: Sequence[range],
        open_stacks: Callable[[Sequence[range]], list[OwnStack]],
        is_needed: Callable[[], bool],
    ) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from transformers.distributed.expert_parallel import AllToAllEP

        self.is_needed, self._open_stacks = is_needed, open_stacks
        self._group, self._device, self._owned = group, device, owned
        # The exchange gives every rank equally many slots. A rank with fewer experts leaves its last ones empty.
        width = max(map(len, owned))
        slots = [rank * width + place for rank, experts in enumerate(owned) for place in range(len(experts))]
        self._slots = None if slots[-1] == len(slots) - 1 else torch.tensor(slots, device=device)
        experts: Any = SimpleNamespace(forward=None, num_experts=width)
        # A real mesh of one rank would need a new process group, which all ranks of the job would have to create.
        no_tensor_parallelism: Any = SimpleNamespace(get_group=lambda: group, size=lambda: 1)
        self._exchange = AllToAllEP(experts, DeviceMesh.from_group(group, device.type), no_tensor_parallelism)

    @functools.cached_property
    def stacks(self) -> list[OwnStack]:
        return self._open_stacks(self._owned)

    def full_stacks(self) -> list[OwnStack]:
        """A copy of all experts, for a pass that cannot send tokens. All ranks call this."""
        return self._open_stacks([range(self._owned[-1].stop)] * len(self._owned))

    def is_same_on_all_ranks(self, text: str) -> bool:
        """Whether all ranks pass this text."""
        checksum = zlib.crc32(text.encode())
        with torch.inference_mode(False):
            extremes = torch.tensor([checksum, -checksum], device=self._device)
            dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group)
        return not sum(extremes.tolist())

    def forget_stacks(self) -> None:
        """Have the next pass open the stacks again, since their bytes have been overwritten. All ranks call this."""
        vars(self).pop("stacks", None)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy or a pickle of the module gets None, since no engine holds shards of it."""
        return type(None), ()

    def __call__(self, run: RunExperts, hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """What `run` would return if this rank had all experts. All ranks call this."""
        from transformers.distributed import expert_parallel

        limit = max(2 * experts.numel(), _MIN_PIECE_BYTES // (hidden.shape[-1] * hidden.element_size()))
        slots = experts.long() if self._slots is None else self._slots[experts]
        own, sizes = self._owned[self._group.rank()], [0] * self._owned[-1].stop

        def read_counts(exchange: Proceed, received: Tensor, sent: Tensor, **options: object) -> None:
            # Both are (ranks, slots). Read any later, they would make the host wait until the tokens have arrived.
            exchange(received, sent, **options)
            sizes[own.start : own.stop] = received.sum(0).tolist()[: len(own)]

        def in_one_dtype(rows: Tensor, *routing: Tensor) -> Tensor:
            # An idle rank's row is a sum, which CUDA's autocast makes in float32. All ranks must send one dtype back.
            return self._in_pieces(run, limit, sizes, rows.to(hidden.dtype), *routing).to(hidden.dtype)

        with (
            patcher.overriding(self._exchange, experts_forward=in_one_dtype),
            patcher.wrapping(expert_parallel, "all_to_all_single", read_counts),
        ):
            return self._exchange(hidden, slots, weights).to(hidden.dtype)

    def _in_pieces(
        self, run: RunExperts, limit: int, sizes: Sequence[int], rows: Tensor, slots: Tensor, weights: Tensor
    ) -> Tensor:
        """Run this rank's experts. More than `limit` rows go in pieces, which the backward pass computes again."""
        experts = slots + self._owned[self._group.rank()].start
        if len(rows) <= limit:
            with scope.setting(known_sizes, sizes):
                return run(rows, experts, weights)
        if torch.is_grad_enabled():
            run = functools.partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        return torch.cat(list(map(run, rows.split(limit), experts.split(limit), weights.split(limit))))
