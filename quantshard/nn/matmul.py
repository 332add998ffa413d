"""The frozen matmul: an input times a quantized weight, plus low-rank terms, for linear layers and for experts.

The weight is dequantized for the forward pass and again for the backward pass, so no 16-bit copy is kept between.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantshard.nn.weights import QuantizedWeight

Multiply = Callable[[Tensor, Tensor], Tensor]
"""Multiplies rows of the input by matrices of shape (experts, in, out)."""


class Batch(NamedTuple):
    """Experts that are dequantized together, and the rows of the input that they multiply."""

    rows: slice
    experts: Sequence[int | None]
    """None stands for an expert without rows, whose matrix `multiply` never reads."""
    multiply: Multiply


@dataclass(frozen=True)
class LowRankTerm:
    """The update `scaling * left @ right` to a weight of shape (..., rows, columns).

    `left` is (..., rows, rank) and `right` is (..., rank, columns). For a stack, the first dimension is the expert.
    """

    left: Tensor
    right: Tensor
    scaling: float
    name: str = ""
    """The adapter that it comes from."""

    @functools.cached_property
    def by_expert(self) -> list["LowRankTerm"]:
        """Each expert's own term. Indexing would make a gradient of the whole stack's size for each expert."""
        return [LowRankTerm(*pair, self.scaling) for pair in zip(self.left.unbind(), self.right.unbind(), strict=True)]

    def product(self, input: Tensor, transposed: bool = False, multiply: Multiply = torch.matmul) -> Tensor:
        """`input` times the update, or times its transpose."""
        left, right = self.left.to(input.dtype), self.right.to(input.dtype)
        first, second = (right.mT, left.mT) if transposed else (left, right)
        return multiply(multiply(input, first) * self.scaling, second)


def frozen_matmul(
    input: Tensor,
    weight: QuantizedWeight,
    transposed: bool,
    terms: Sequence[LowRankTerm] = (),
    batches: Sequence[Batch] | None = None,
    multiply: Multiply = torch.matmul,
) -> Tensor:
    """`input @ (weight + terms)`, with gradients for the input and for the terms.

    Args:
        input: (..., in), in the dtype to compute in.
        weight: a matrix (in, out) or a stack (experts, in, out). If `transposed`, the last two are (out, in).
        terms: updates to the weight, laid out as it is.
        batches: for a stack, which experts take which rows. Rows after the last batch give zeros.
        multiply: multiplies the input by a term's factor. For a stack it must route the rows as `batches` do.

    Returns:
        (..., out).
    """
    output = _FrozenMatmul.apply(input, weight, transposed, batches)
    return sum((term.product(input, transposed, multiply) for term in terms), output)


def autocast(input: Tensor) -> Tensor:
    """The input in the dtype that autocast would give a matmul."""
    device = input.device.type
    return input.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else input


class _FrozenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: QuantizedWeight, transposed: bool, batches: Sequence[Batch] | None
    ) -> Tensor:
        ctx.arguments = weight, not transposed, batches
        if batches is None and input.numel():  # A layer without rows, such as an idle expert, dequantizes nothing.
            matrix = weight.dequantize(input.dtype)
            return input @ (matrix.mT if transposed else matrix)
        output = input.new_empty(*input.shape[:-1], weight.decoder.shape[-2 if transposed else -1])
        if batches:
            dequantize = weight.dequantizer(input.dtype)
            orient = (lambda matrices: matrices.mT) if transposed else (lambda matrices: matrices)
            for batch in batches:
                output[batch.rows] = batch.multiply(input[batch.rows], orient(dequantize(batch.experts)))
        if (done := batches[-1].rows.stop if batches else 0) < len(output):
            output[done:] = 0
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        gradient = gradient if ctx.arguments[-1] is None else gradient.contiguous()  # grouped_mm needs that.
        return _FrozenMatmul.apply(gradient, *ctx.arguments), None, None, None
