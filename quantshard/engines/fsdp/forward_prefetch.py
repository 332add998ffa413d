"""Starts a layer's all-gather while the layer before it runs, for layers that send tokens to their experts.

FSDP2 overlaps an all-gather with compute only if the CPU runs ahead of the GPU. Here the CPU waits for the routing in
each layer, so the next all-gather would queue behind the tokens, and the GPU would idle until it ends.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from quantshard.patching import Proceed


class ForwardPrefetch:
    """Hooks that prefetch each of `units`, which are `FSDPParamGroup`s, during a forward pass of `root`.

    `set_modules_to_forward_prefetch` would also prefetch when a script calls one layer. It would keep an all-gather
    that no layer has used, too, whose weights may be outdated by the next pass.
    """

    def __init__(self, root: nn.Module, units: Sequence[Any]) -> None:
        self._started: list[Any] | None = None
        # A forward hook could not end the pass, since torch calls none after a KeyboardInterrupt.
        vars(root)["_call_impl"] = functools.partial(self._run_pass, root._call_impl)
        for unit, following in itertools.pairwise(units):
            prefetch = functools.partial(self._prefetch, unit, following)
            unit.modules[0].register_forward_pre_hook(torch.compiler.disable(prefetch))

    def _run_pass(self, call: Proceed, /, *args: object, **kwargs: object) -> object:
        self._started = []
        try:
            return call(*args, **kwargs)
        finally:
            self._end()

    def _prefetch(self, unit: Any, following: Any, module: nn.Module, args: object) -> None:
        if self._started is not None and not unit.gathers_experts:  # With its experts, one rank may be running alone.
            self._started.append(following)
            unit._prefetch_unshard(following, "forward")

    @torch.compiler.disable
    def _end(self) -> None:
        """Finish and free the all-gathers of layers that the pass has skipped."""
        started, self._started = self._started, None
        for unit in started or ():
            if unit._all_gather_result is not None and not unit.gathers_experts:
                unit.wait_for_unshard()
                unit.reshard()
