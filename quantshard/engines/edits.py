"""Notices the frozen weights that a script changes between the load and the start of training.

An adapter does not hold those, so it cannot be merged into the checkpoint. Each rank keeps checksums of its own shard.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from quantshard.distributed import as_bytes, full_tensor, is_shard, local_shard
from quantshard.formats import is_packed

_CHECKSUMS, _EDITED = "_loaded_checksums", "_edited_parameters"
"""A module's attributes, by parameter. They are plain data, since a pickle must open without quantshard."""
_STRIDE = 61
"""Of a matrix, every so many values are read. That reaches each row, and few other lengths are its multiples."""


def remember(model: nn.Module) -> None:
    """Take the checksums, at the end of a load."""
    for _, module, name, parameter in _parameters(model):
        span = shard.span if (shard := local_shard(parameter)) else range(parameter.numel())
        if (values := _sample(parameter, span)) is not None:
            sums = {str(dtype): _checksum(values, dtype) for dtype in (torch.bfloat16, torch.float16)}
            vars(module).setdefault(_CHECKSUMS, {})[name] = tuple(parameter.shape), span, sums


def find(model: nn.Module) -> list[str]:
    """The keys of the loaded parameters whose values on this rank have changed. A cast does not count."""
    found = []
    for key, module, name, parameter in _parameters(model):
        shape, span, sums = vars(module).get(_CHECKSUMS, {}).get(name, (None, None, None))
        if shape == tuple(parameter.shape) and (values := _sample(parameter, span)) is not None:
            dtype = torch.float16 if parameter.dtype == torch.float16 else torch.bfloat16
            found += [key] * (_checksum(values, dtype) != sums[str(dtype)])
    return found


def mark(model: nn.Module, keys: Collection[str]) -> None:
    """Remember that these parameters were edited, for `marked`."""
    for key, module, name, _ in _parameters(model) if keys else ():
        if key in keys:
            vars(module).setdefault(_EDITED, set()).add(name)


def marked(model: nn.Module) -> list[tuple[str, str]]:
    """The path of the module, and the name, of each edited parameter."""
    return [(path, name) for path, each in model.named_modules() for name in sorted(vars(each).get(_EDITED, ()))]


def _parameters(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    for path, module in model.named_modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and not nn.parameter.is_lazy(parameter):
                yield f"{path}.{name}", module, name, parameter


@torch.no_grad()
def _sample(parameter: Any, span: range) -> Tensor | None:
    """Some of the flat values in `span`. None if this rank cannot read them by itself."""
    is_reordered = getattr(getattr(parameter, "quant_state", None), "packing_format_for_cpu", False)
    if is_reordered or parameter.is_meta or parameter.layout != torch.strided or "ds_id" in vars(parameter):
        return None
    if is_shard(parameter):
        if (shard := local_shard(parameter)) is None or shard.span != span:
            return None
        values = shard.local[: len(span)]
    elif type(data := full_tensor(parameter.data)) is Tensor and data.is_contiguous() and not data.is_quantized:
        if not data.untyped_storage().nbytes():  # FSDP1 has freed it, after an evaluation before training.
            return None
        values = data.view(-1)[span.start : span.stop]
    else:
        return None
    sample = values[:: _STRIDE if parameter.ndim > 1 or is_packed(parameter) else 1].contiguous()
    is_float = sample.is_floating_point() and sample.itemsize > 1 and not is_packed(parameter)
    return sample if is_float else as_bytes(sample)


def _checksum(values: Tensor, dtype: torch.dtype) -> int:
    bits = values.to(dtype).view(torch.int16) if values.is_floating_point() else values
    return int(bits.sum(dtype=torch.int64))
