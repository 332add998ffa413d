"""Gives a simulated rank a network, and peers that route their tokens as it does.

Each collective occupies one stream for as long as its bytes would take. So, as with NCCL, collectives run in order,
start once the calling stream has reached them, and overlap with compute. On a CPU, bytes are counted and take no time.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from quantshard.patching import patcher

_LATENCY_SECONDS = 30e-6
_COLLECTIVES = ("all_gather_into_tensor", "all_gather_single", "reduce_scatter_tensor", "reduce_scatter_single")


class Link:
    """The network of a rank of the `fake` backend. Install it before DeepSpeed starts, which keeps torch's functions.

    Attributes:
        rate: The bytes that the rank can receive in a second. With 0 the network is perfect.
        skew: How many times its even part of the tokens the rank gets.
        received: The bytes so far.
    """

    def __init__(self) -> None:
        self.rate, self.skew, self.received = 0.0, 1, 0.0

    def install(self, stack: ExitStack) -> None:
        from transformers.distributed import expert_parallel

        stack.enter_context(patcher.wrapping_each((dist, name, self._collective) for name in _COLLECTIVES))
        # A rank copies parts of its experts from the others once, before the timed steps.
        stack.enter_context(patcher.overriding(dist, all_to_all_single=lambda *args, **kwargs: None))
        stack.enter_context(
            patcher.overriding(
                expert_parallel,
                all_to_all_single=self._exchange_counts,
                all_to_all_single_autograd=lambda rows, sizes, *others: _Exchange.apply(rows, sum(sizes), self),
            )
        )

    def _collective(self, run: Callable[..., Any], *args: Any, async_op: bool = False, **kwargs: Any) -> object:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        work = self.transfer(functools.partial(run, *args, **kwargs), tensors)
        if async_op:
            return work
        work.wait()
        return None

    def _exchange_counts(self, received: Tensor, sent: Tensor, group: object) -> None:
        """Every peer sends rank 0 what rank 0 sends itself. Both tensors are (ranks, a rank's experts)."""
        self.transfer(lambda: received.copy_(self.skew * sent[0]), [received, sent]).wait()

    def transfer(self, run: Callable[[], object], tensors: Sequence[Tensor]) -> "_Work":
        """Start a collective that `run` makes, on these tensors. The largest is what all ranks together move."""
        size = max(each.nbytes for each in tensors) * (1 - 1 / dist.get_world_size())
        self.received += size
        if not (self.rate and torch.cuda.is_available()):
            run()
            return _Work(None, ())
        wire, copier, cycles_per_second = _network()
        wire.wait_stream(torch.cuda.current_stream())
        copier.wait_stream(wire)
        with torch.cuda.stream(copier):  # The copy is a part of the transfer's time, and does not add to it.
            run()
        with torch.cuda.stream(wire):
            torch.cuda._sleep(int((_LATENCY_SECONDS + size / self.rate) * cycles_per_second))
        wire.wait_stream(copier)
        return _Work(wire.record_event(), tensors)


class _Work:
    """A collective in flight. It keeps its tensors alive until the stream that uses them has waited for it."""

    def __init__(self, done: Any, tensors: Sequence[Tensor]) -> None:
        self.done, self.tensors = done, tensors

    def wait(self, *args: object) -> None:
        if self.done:
            torch.cuda.current_stream().wait_event(self.done)
        self.tensors = ()


@functools.cache
def _network() -> tuple[Any, Any, float]:
    """The stream of all collectives, one for their copies, and the rate at which `torch.cuda._sleep` counts."""
    start, end, cycles = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), 2 * 10**8
    torch.cuda._sleep(cycles)  # Lets the clock come up.
    start.record()
    torch.cuda._sleep(cycles)
    end.record()
    end.synchronize()
    return torch.cuda.Stream(priority=-1), torch.cuda.Stream(priority=-1), 1000 * cycles / start.elapsed_time(end)


class _Exchange(torch.autograd.Function):
    """An all-to-all that gives `count` rows: this rank's own, repeated or cut off."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, count: int, link: Link) -> Tensor:
        ctx.count, ctx.link = len(rows), link
        arrived = rows.new_empty(count, rows.shape[-1])

        def fill() -> None:
            for piece in arrived.split(len(rows)) if len(rows) else ():
                piece.copy_(rows[: len(piece)])

        link.transfer(fill, [rows, arrived]).wait()
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Exchange.apply(gradient, ctx.count, ctx.link), None, None
