"""`PackedGroupedLinear`: DeepSeek-V4's grouped output projection, with a packed weight."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from quantshard.architectures import is_grouped_linear
from quantshard.formats import Packing
from quantshard.nn.linear import PackedLinear
from quantshard.nn.matmul import Batch, autocast, frozen_matmul


@dataclass(frozen=True)
class _ByGroup:
    """Decodes a (groups * out, in) matrix as a stack of shape (groups, out, in)."""

    packing: Packing
    shape: tuple[int, ...]
    nbytes: int
    dtype = None

    def dequantize(self, data: Tensor, dtype: torch.dtype, experts: Sequence[int | None] | None = None) -> Tensor:
        return self.packing.dequantize(data, dtype).unflatten(0, self.shape[:2])


class PackedGroupedLinear(PackedLinear):
    """Maps (..., groups, in) to (..., groups, out). Each group has its own rows of the weight."""

    def __init__(self, linear: nn.Linear, packing: Packing) -> None:
        super().__init__(linear, packing)
        self.n_groups = groups = linear.n_groups
        self._by_group = _ByGroup(packing, (groups, self.out_features // groups, self.in_features), packing.nbytes)

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        rows = autocast(input).reshape(-1, self.n_groups, self.in_features).transpose(0, 1)
        batch = Batch(slice(0, self.n_groups), range(self.n_groups), torch.bmm)
        output = frozen_matmul(rows, self.record._replace(decoder=self._by_group), transposed=True, batches=[batch])
        return output.transpose(0, 1).reshape(*input.shape[:-1], output.shape[-1])


def packed_layer(linear: nn.Linear, packing: Packing) -> PackedLinear:
    """The packed layer that computes what `linear` does."""
    return (PackedGroupedLinear if is_grouped_linear(linear) else PackedLinear)(linear, packing)
