"""All-gathers ZeRO-3's partitions as bytes: one collective and one copy, whatever their dtypes.

This runs for every parameter several times a step, and the CPU's time here decides how long a step takes.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from quantshard.engines.zero3 import sharded_scales
from quantshard.formats import ALIGNMENT
from quantshard.patching import Proceed

_BUCKET_BYTES = 2**25
# bitsandbytes' parameters would run Python for every attribute that is read.
_as_plain_tensors = torch._C.DisableTorchFunctionSubclass


def install(parameters: Sequence[nn.Parameter], config: Any) -> None:
    """Replace the parameters' all-gather methods. `config` is DeepSpeed's `zero_optimization`.

    They are set on the instances, so that a model keeps working after `remove_patches()`. NVMe, hpZ, MiCS, sequential
    gathers, several process groups and a single rank keep DeepSpeed's own.
    """
    groups = {parameter.ds_process_group for parameter in parameters}
    if (
        len(groups) > 1
        or dist.get_world_size(*groups) == 1
        or any(each.nvme_swapper or each.ds_zero_param_process_group for each in parameters)
        or getattr(config, "allgather_sequential", False)
        or getattr(config, "mics_shard_size", 0) > 0
    ):
        return
    for parameter in parameters:
        if not can_gather([parameter]):
            parameter.all_gather_coalesced = functools.partial(_fetch, parameter.all_gather_coalesced)
            parameter.all_gather = functools.partial(_gather_persistent, parameter.all_gather)
            parameter._gathers_bytes = True


def can_gather(parameters: Sequence[nn.Parameter]) -> bool:
    """Whether there are parameters, and `install` has covered them all."""
    return bool(parameters) and all("_gathers_bytes" in vars(each) for each in parameters)


@functools.cache
def statuses() -> Any:
    """DeepSpeed's `ZeroParamStatus`, imported once."""
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    return ZeroParamStatus


def _fetch(stock: Proceed, params: Iterable[nn.Parameter], *args: object, **kwargs: object) -> object:
    """Replaces `all_gather_coalesced`: starts an all-gather, and returns its handle."""
    params = list(params)
    is_one_tensor = len(params) == 1 and not sharded_scales.released(params)  # DeepSpeed gathers that without a copy.
    if args or any(kwargs.values()) or is_one_tensor or not can_gather(params):
        return stock(params, *args, **kwargs)
    return _Gather(params, for_compute=True)


class _Gather:
    """An all-gather in flight, with the `wait` that DeepSpeed's coordinator calls.

    `table` is uint8 of shape (ranks, bytes). Each row has one rank's partitions, end to end, and is padded to a
    multiple of 16 bytes. NCCL copies a row that starts anywhere else one byte at a time.
    """

    def __init__(self, parameters: list[nn.Parameter], for_compute: bool = False) -> None:
        from deepspeed import comm

        self.parameters = sorted(parameters, key=lambda each: each.ds_id)  # A set's order differs among ranks.
        self.parameters += sharded_scales.released(self.parameters)
        group, device = parameters[0].ds_process_group, parameters[0].device
        parts = [_as_sent(each, device, for_compute) for each in self.parameters]
        self.dtypes, self.lengths = [part.dtype for part in parts], [part.nbytes for part in parts]
        raw = [part if part.dtype is torch.uint8 else part.view(torch.uint8) for part in parts]
        if padding := -sum(self.lengths) % ALIGNMENT:
            self.lengths.append(padding)
            raw.append(raw[0].new_zeros(padding))
        self.table: Tensor | None = torch.empty(group.size(), sum(self.lengths), dtype=torch.uint8, device=device)
        own = torch.cat(raw, out=self.table[group.rank()])
        self.work = comm.allgather_fn(self.table.view(-1), own, group=group, async_op=True)
        in_flight = statuses().INFLIGHT
        for parameter in self.parameters:
            parameter.ds_status = in_flight

    def wait(self, **options: object) -> None:
        if self.table is None:
            return
        table, self.table, available = self.table, None, statuses().AVAILABLE
        self.work.wait()
        self.work = None
        # Not views of one buffer: a view that autograd keeps of a small parameter would keep them all.
        ranks = len(table)
        outputs = [table.new_empty((ranks, length)) for length in self.lengths]
        torch.split_with_sizes_copy(table, self.lengths, dim=1, out=outputs)
        _record_stream(table)
        with _as_plain_tensors():
            # The padding's output, if any, is left over.
            for parameter, dtype, values in zip(self.parameters, self.dtypes, outputs, strict=False):
                if dtype is not torch.uint8:
                    values = values.view(dtype)
                if values.numel() > parameter.ds_numel:
                    values = values.view(-1)[: parameter.ds_numel]
                if dtype is not parameter.ds_tensor.dtype:
                    values = values.to(parameter.ds_tensor.dtype)
                parameter.data, parameter.ds_status = values.view(*parameter.ds_shape or [()]), available


def _as_sent(parameter: nn.Parameter, device: torch.device, for_compute: bool) -> Tensor:
    """This rank's partition on `device`, in the dtype to send.

    DeepSpeed's autocast names a `comm_dtype`. That applies only `for_compute`, since what stays gathered may be saved,
    and so must be exact.
    """
    own, dtype = parameter.ds_tensor, vars(parameter).get("comm_dtype") if for_compute else None
    return own if dtype is None and own.device == device else own.to(device, dtype)


def _record_stream(tensor: Tensor) -> None:
    """Keep the allocator from reusing this tensor's memory until the current stream is done with it."""
    if not tensor.is_cpu:
        tensor.record_stream(_stream_getter()(tensor.get_device()))


@functools.cache
def _stream_getter() -> Proceed:
    """The function that gives a device's current stream."""
    from deepspeed.accelerator import get_accelerator

    return getattr(torch._C, "_accelerator_getStream", get_accelerator().current_stream)  # Faster, from torch 2.6.


def release(parameter: nn.Parameter) -> bool:
    """Free a parameter and its scales, and return whether it was gathered."""
    status = statuses()
    if parameter.ds_status is not status.AVAILABLE:
        return False
    words = vars(parameter).get("_scale_words")
    with _as_plain_tensors():
        for tensor in [parameter] if words is None else [parameter, words]:
            _record_stream(tensor)
            tensor.data, tensor.ds_status = _empty(tensor.dtype, tensor.device), status.NOT_AVAILABLE
    return True


@functools.cache
def _empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The empty tensor that released parameters of this dtype and device all refer to."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)


def _gather_persistent(stock: Proceed, param_list: list[nn.Parameter] | None = None, **options: object) -> object:
    """Replaces `all_gather`. After each step DeepSpeed would gather persistent parameters one at a time."""
    if param_list and not options and can_gather(param_list) and all(each.ds_persist for each in param_list):
        gather_now(param_list)
        return None
    return stock(param_list, **options)


def gather_now(parameters: Iterable[nn.Parameter]) -> None:
    """All-gather those parameters that are released, in buckets, and wait for them."""
    from deepspeed.accelerator import get_accelerator

    missing, start, size = [each for each in parameters if each.ds_status is statuses().NOT_AVAILABLE], 0, 0
    for end, parameter in enumerate(missing, 1):
        size += parameter.ds_numel * parameter.element_size()
        if size >= _BUCKET_BYTES or end == len(missing):
            _Gather(missing[start:end]).wait()
            start, size = end, 0
    if not get_accelerator().resolves_data_dependency():
        get_accelerator().synchronize()  # As DeepSpeed's own does: its other streams go on to read the partitions.
