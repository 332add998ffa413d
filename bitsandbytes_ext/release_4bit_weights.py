"""Backward reads a 4-bit weight from its parameter, so that no saved view keeps the gathered data alive."""

from collections.abc import Iterator

import torch

from quantshard import log
from quantshard.engines.zero3 import partitions
from quantshard.patching import Hook, Patch, Proceed


class _Transposed:
    """Stands in for the saved pair `(None, weight.t())`, and takes the view only when backward unpacks it.

    Before bitsandbytes 0.50, the layer passes `weight.t()` to the matmul.
    """

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = weight

    def __iter__(self) -> Iterator[torch.Tensor | None]:
        return iter((None, self._weight.t()))


def _matmul_4bit(proceed: Proceed, A: torch.Tensor, B: torch.Tensor) -> torch.Tensor:
    output = proceed()
    weight = B if partitions.is_partitioned(B) or B.shape[0] != 1 else B._base
    if partitions.is_partitioned(weight) and output.grad_fn is not None:
        # The graph node of an autograd.Function is its ctx. ZeRO-3 gathers into the parameter again before backward.
        kept = getattr(output.grad_fn, "tensors", None)
        if kept is not None and kept[1] is not None:
            output.grad_fn.tensors = (kept[0], B) if weight is B else _Transposed(weight)
        elif kept is None and A.numel() and A.requires_grad:
            log.warn_once("this bitsandbytes release keeps weights for backward in a new way; they may stay gathered.")
    return output


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3, every gathered 4-bit weight stays in memory until backward",
    landed=("bitsandbytes.autograd._functions:MatMul4Bit._saved_weight",),
    hooks=(Hook("bitsandbytes:matmul_4bit", _matmul_4bit),),
)
