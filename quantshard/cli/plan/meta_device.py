"""Runs a model on the meta device as it would run on a GPU, and counts the bytes that are alive."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from quantshard.cli import limits
from quantshard.patching.patcher import overriding


def _storages(values: object) -> dict[int, Any]:
    """The storages of the meta tensors in a nested structure, by their id."""
    tensors = (each for each in pytree.tree_leaves(values) if type(each) in (Tensor, torch.nn.Parameter))
    return {id(storage): storage for storage in (each.untyped_storage() for each in tensors if each.is_meta)}


class Meter(TorchDispatchMode):
    """Counts the bytes of meta tensors: `alive` now, and their `peak`.

    Meta tensors have no values. Where a model reads one, it gets the answer for one text without padding, whose tokens
    are routed evenly to the experts.
    """

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.alive = self.peak = self._operations = 0
        self._tokens = self._routed = tokens
        self._made_by: dict[int, str] = {}

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        self._operations += 1
        if self._operations > limits.OPERATIONS:
            raise RuntimeError(f"it takes more than {limits.OPERATIONS:,} operations; try a shorter --seq-len")
        name = func.overloadpacket.__name__
        if name == "_local_scalar_dense" and args[0].is_meta:
            return self._maker(args[0]) == "all" if args[0].dtype == torch.bool else 0
        if name == "histc":
            self._routed = args[0].numel()
            result = args[0].new_empty(args[1])
        elif name == "_grouped_mm":  # Its meta kernel wants a GPU's alignment and dtype.
            left, right, offsets = args[:3] if args[2:] else (*args, kwargs["offs"])
            groups = [len(offsets)] if left.ndim == right.ndim else []
            result = left.new_empty(*groups, left.shape[-2], right.shape[-1])
        else:
            result = func(*args, **kwargs or {})
        inputs = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in inputs and key not in self._made_by:
                self._made_by[key] = name
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._free, key, storage.nbytes())
        self.peak = max(self.peak, self.alive)
        return result

    def _free(self, key: int, size: int) -> None:
        self.alive -= size
        del self._made_by[key]

    def _maker(self, tensor: Tensor) -> str | None:
        """The name of the operator that allocated this tensor."""
        return self._made_by.get(id(tensor.untyped_storage()))

    def by_expert(self, tensor: Tensor) -> list[int]:
        """Made-up values for a tensor of shape (experts,): where each expert's rows end, or how many it has."""
        count = len(tensor)
        if self._maker(tensor) == "cumsum":
            return [self._routed * (index + 1) // count for index in range(count)]
        return [max(1, self._tokens // count)] * count


class _FusedAttention(torch.autograd.Function):
    """Allocates what FlashAttention does, for inputs of shape (batch, heads, length, head size).

    On the meta device, torch's own attention would allocate all the scores.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        batch, heads, length, _ = query.shape
        output = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)
        sums = query.new_empty(batch, heads, length, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, output, sums, None if mask is None else mask.to(query.dtype))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors[:3]
        _accumulator = torch.empty_like(inputs[0], dtype=torch.float32)
        return (*map(torch.empty_like, inputs), None)


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: object, **options: object
) -> Any:
    """Stands for torch's `scaled_dot_product_attention`."""
    return _FusedAttention.apply(query, key, value, attn_mask)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Dropout as on a GPU, which keeps a mask of one byte for each value."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


@contextmanager
def measuring(tokens: int, attention: Callable[..., Tensor]) -> Iterator[Meter]:
    """Inside the block meta tensors allocate as a GPU's would, and the `Meter` counts their bytes.

    torch's functions are replaced, because a `TorchFunctionMode` is off when backward recomputes a layer.
    """
    meter, tolist = Meter(tokens), Tensor.tolist
    with (
        overriding(functional, scaled_dot_product_attention=attention, dropout=_dropout),
        # Autocast refuses the meta device, and so does checkpointing in older torch.
        overriding(torch, is_autocast_enabled=lambda *_: False, autocast=lambda *_, **__: nullcontext()),
        overriding(torch.utils.checkpoint, _infer_device_type=lambda *_: "cpu"),
        overriding(
            Tensor, tolist=lambda self: meter.by_expert(self) if self.is_meta and self.ndim == 1 else tolist(self)
        ),
        meter,
    ):
        yield meter
