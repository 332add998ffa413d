"""A quantized linear layer and its LoRA as one autograd operation.

The low-rank product is written first, and the frozen matmul adds to it as it stores its own result. So no pass over
the output is spent on scaling or adding.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantshard.nn import reuse
from quantshard.nn.weights import QuantizedWeight

_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
_linear = torch._C._nn.linear  # ZeRO-3 replaces `functional.linear` with a slower one.
_untracked = getattr(torch._C, "_AutoDispatchBelowADInplaceOrView", torch.no_grad)
"""Like `torch.no_grad()`, but it takes less host time, and so does each operator inside it. torch 2.3 lacks it."""


class Frozen(NamedTuple):
    """A quantized linear layer, ready for one input."""

    weight: QuantizedWeight
    """A matrix of shape (out, in), which the engine must have gathered for forward and for backward."""
    bias: Tensor | None
    compute_dtype: torch.dtype
    output_dtype: torch.dtype


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The pack and unpack hooks that autograd saves tensors with. None if it has none, or torch is too old to say."""
    return _top_hooks(True) if _top_hooks else None


def linear(input: Tensor, frozen: Frozen, term: Tensor | None = None, scaling: float = 1.0) -> Tensor:
    """`input @ weight.T + bias + scaling * term`, for an input (..., in) and a term (..., out)."""
    input = input.to(frozen.compute_dtype).contiguous()
    return _Linear.apply(input, frozen.bias, term, scaling, frozen, input.requires_grad and torch.is_grad_enabled())


def lora_linear(
    input: Tensor, frozen: Frozen, down: Tensor, up: Tensor, scaling: float, dropped: Tensor | None = None
) -> Tensor:
    """`input @ weight.T + bias + scaling * dropped @ down.T @ up.T`.

    The output gets its autograd node first, and its values afterwards.

    Args:
        input: (..., in).
        down: (rank, in), in the dtype to compute the low-rank product in.
        up: (out, rank), in the same dtype.
        dropped: The input after dropout, if there is any.
    """
    dtype = frozen.compute_dtype
    has_one_dtype = input.dtype is down.dtype is dtype
    if dropped is not None or not has_one_dtype:  # Autograd then sums the input's two gradients in its own dtype.
        dropped, input = (input if dropped is None else dropped).to(down.dtype).contiguous(), input.to(dtype)
    input, needs_gradient = input.contiguous(), input.requires_grad and torch.is_grad_enabled()
    with _untracked():
        rows = input.flatten(0, -2)
        low = _linear(rows if dropped is None else dropped.flatten(0, -2), down)
    output = _apply_lora(input, dropped, down, up, frozen.bias, (low, scaling, frozen))
    # Non-reentrant checkpointing stops recomputing as soon as a block's last tensor is saved. If that was just now,
    # nothing will read this output, and the lines below never run.
    with _untracked():
        target, matrix = output.flatten(0, -2), reuse.matrix_for_forward(frozen.weight, rows, needs_gradient)
        if has_one_dtype and _accumulates(frozen):
            torch.mm(low, up.t(), out=target).addmm_(rows, matrix.t(), beta=scaling)
        else:
            _store(target, rows, matrix, frozen, _linear(low, up), scaling)
    return output


def _accumulates(frozen: Frozen) -> bool:
    """Whether the frozen matmul can add to a term. It adds only one thing, and only in its own dtype."""
    return frozen.bias is None and frozen.output_dtype is frozen.compute_dtype


def _store(target: Tensor, rows: Tensor, matrix: Tensor, frozen: Frozen, term: Tensor | None, scaling: float) -> None:
    """Write `rows @ matrix.T + bias + scaling * term` to `target`."""
    if term is not None and _accumulates(frozen):
        target.copy_(term).addmm_(rows, matrix.t(), beta=scaling)
        return
    product = target if target.dtype is rows.dtype else torch.empty_like(target, dtype=rows.dtype)
    if frozen.bias is None:
        torch.mm(rows, matrix.t(), out=product)
    else:
        torch.addmm(frozen.bias.to(rows.dtype), rows, matrix.t(), out=product)
    target.copy_(product)  # It does nothing if they are the same.
    if term is not None:
        target.add_(term, alpha=scaling)


def _new_output(input: Tensor, frozen: Frozen) -> Tensor:
    """A tensor of its own. A view could not be changed in place, and selective checkpointing may cache a product."""
    return input.new_empty((*input.shape[:-1], frozen.weight.decoder.shape[0]), dtype=frozen.output_dtype)


def _for_bias(gradient: Tensor) -> Tensor:
    """A bias's gradient, in at least float32. Autograd casts it to the bias's dtype."""
    return gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.promote_types(gradient.dtype, torch.float32))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        bias: Tensor | None,
        term: Tensor | None,
        scaling: float,
        frozen: Frozen,
        needs_gradient: bool,
    ) -> Tensor:
        ctx.weight, ctx.dtype, ctx.scaling = frozen.weight, input.dtype, scaling
        output, rows = _new_output(input, frozen), input.flatten(0, -2)
        matrix = reuse.matrix_for_forward(frozen.weight, rows, needs_gradient)
        _store(output.flatten(0, -2), rows, matrix, frozen, None if term is None else term.flatten(0, -2), scaling)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needs, for_input = ctx.needs_input_grad, None
        if needs[0]:
            for_product = gradient.to(ctx.dtype)
            for_input = for_product @ reuse.matrix_for_backward(ctx.weight, for_product)
        for_bias, for_term = _for_bias(gradient) if needs[1] else None, gradient * ctx.scaling if needs[2] else None
        return for_input, for_bias, for_term, None, None, None


class _LoraLinear(torch.autograd.Function):
    """The gradients of `lora_linear`. Its forward pass only saves tensors, and allocates the output."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        dropped: Tensor | None,
        down: Tensor,
        up: Tensor,
        bias: Tensor | None,
        others: tuple[Tensor, float, Frozen],
    ) -> Tensor:
        low, scaling, frozen = others
        # Parameters are kept, and not saved. Checkpointing would spend host time on them, and older torch drops a
        # parameter's hooks along with the copy that it unpacks. Like torch, we check versions unless hooks are on.
        factors = (down, up) if type(down) is type(up) is nn.Parameter else ()
        is_checked = factors and not saved_tensor_hooks()
        versions = (down._version, up._version) if is_checked else None
        ctx.settings = frozen.weight, input.dtype, scaling, dropped is not None, factors, versions
        ctx.save_for_backward(input if dropped is None else dropped, low, *() if factors else (down, up))
        return _new_output(input, frozen)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weight, dtype, scaling, has_dropped, factors, versions), needs = ctx.settings, ctx.needs_input_grad
        input, low, down, up = ctx.saved_tensors + factors
        if versions and versions != (down._version, up._version):
            raise RuntimeError("A LoRA weight was modified by an inplace operation before its backward pass.")
        rows, flat = input.flatten(0, -2), gradient.reshape(-1, gradient.shape[-1])
        if torch.is_grad_enabled():  # For a second derivative, it must depend on the input and the factor.
            low = torch.mm(rows, down.t())
        # With beta=0, addmm is a scaled product, and takes only the shape of its first argument.
        for_term = flat if flat.dtype is low.dtype else flat.to(low.dtype)
        for_low = torch.addmm(low, for_term, up, beta=0, alpha=scaling)
        for_up = torch.addmm(up, for_term.t(), low, beta=0, alpha=scaling) if needs[3] else None
        for_down = torch.mm(for_low.t(), rows) if needs[2] else None
        for_dropped = torch.mm(for_low, down).view(input.shape) if needs[1] else None
        for_input = None
        if needs[0]:
            for_product = for_term if for_term.dtype is dtype else flat.to(dtype)
            matrix = reuse.matrix_for_backward(weight, for_product)
            if has_dropped:
                for_input = torch.mm(for_product, matrix).view(input.shape)
            else:
                for_input = torch.mm(for_low, down).to(dtype).addmm_(for_product, matrix).view(input.shape)
        return for_input, for_dropped, for_down, for_up, _for_bias(gradient) if needs[4] else None, None


_apply_lora = super(torch.autograd.Function, _LoraLinear).apply  # type: ignore[arg-type]
"""`_LoraLinear.apply` without its checks for functorch's transforms, which the caller must rule out."""
