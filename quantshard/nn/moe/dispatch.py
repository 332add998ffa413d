"""Expert parallelism for one module of experts: each rank runs its own experts, on the tokens of all ranks.

transformers' `AllToAllEP` moves the tokens. The module's own forward pass then gets them with their global expert
numbers, so its biases and adapters keep their full shapes, and their gradients are reduced as any others are.
"""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from quantshard.formats import ALIGNMENT
from quantshard.nn.weights import QuantizedWeight
from quantshard.patching import patcher

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes tokens (tokens, width), their experts (tokens, k) and routing weights (tokens, k). Returns (tokens, width)."""

_MIN_PIECE_BYTES = 2**28


class OwnStack(QuantizedWeight):
    """A stack of which this rank can dequantize only its own experts. They keep their numbers."""

    experts: range
    pieces: Callable[[], list[Tensor]]
    """Returns the bytes that `decoder` needs, as tensors to be laid end to end."""
    shard: Callable[[], Tensor]

    @property
    def tensor(self) -> Tensor:
        return self.shard()  # Reading the parameter would make ZeRO-3 gather it.

    @property
    def held_experts(self) -> range:
        return self.experts

    def read_bytes(self) -> Tensor:
        first, *others = pieces = self.pieces()
        return torch.cat(pieces) if others or first.data_ptr() % ALIGNMENT else first


class Dispatch:
    """Sends each token to the ranks that own its experts, and brings the results back.

    Args:
        owned: Each rank's experts. They are consecutive, and no rank is without one.
        open_stacks: Returns this rank's part of each stack. All ranks call it together.
        is_needed: Whether this pass must dispatch. It need not while a script keeps the stacks gathered.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        owned: Sequence[range],
        open_stacks: Callable[[], list[OwnStack]],
        is_needed: Callable[[], bool],
    ) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from transformers.distributed.expert_parallel import AllToAllEP

        self.is_needed, self._open_stacks, self._first = is_needed, open_stacks, owned[group.rank()].start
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
        return self._open_stacks()

    def forget_stacks(self) -> None:
        """Have the next pass open the stacks again, since their bytes have been overwritten. All ranks call this."""
        vars(self).pop("stacks", None)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy or a pickle of the module gets None, since no engine holds shards of it."""
        return type(None), ()

    def __call__(self, run: RunExperts, hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """What `run` would return if this rank had all experts. All ranks call this."""
        limit = max(2 * experts.numel(), _MIN_PIECE_BYTES // (hidden.shape[-1] * hidden.element_size()))
        slots = experts.long() if self._slots is None else self._slots[experts]
        with patcher.overriding(self._exchange, experts_forward=functools.partial(self._in_pieces, run, limit)):
            return self._exchange(hidden, slots, weights).to(hidden.dtype)

    def _in_pieces(self, run: RunExperts, limit: int, rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        """Run this rank's experts. More than `limit` rows go in pieces, which the backward pass computes again."""
        experts = slots + self._first
        if len(rows) <= limit:
            return run(rows, experts, weights)
        if torch.is_grad_enabled():
            run = functools.partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        return torch.cat(list(map(run, rows.split(limit), experts.split(limit), weights.split(limit))))
