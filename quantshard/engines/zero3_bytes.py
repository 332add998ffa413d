"""Gathers ZeRO-3's partitions as bytes: one collective and one copy, whatever their dtypes."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from quantshard.engines import zero3_scales
from quantshard.patch import Proceed

_BUCKET_BYTES = 2**25
# bitsandbytes' parameters would run Python for every attribute that is read.
_as_plain_tensors = torch._C.DisableTorchFunctionSubclass


def install(parameters: Sequence[nn.Parameter], config: Any) -> None:
    """On the instances, so that a model keeps working after `remove_patches()`. `config` is `zero_optimization`."""
    groups = {parameter.ds_process_group for parameter in parameters}
    is_plain = len(groups) == 1 and dist.get_world_size(*groups) > 1 and not any(map(_has_own_gather, parameters))
    is_plain &= not getattr(config, "allgather_sequential", False) and getattr(config, "mics_shard_size", 0) <= 0
    for parameter in parameters:
        if not vars(parameter).get("_gathers_bytes"):
            parameter.partition = functools.partial(_keep_if_in_use, parameter.partition, parameter)
            if is_plain:
                parameter.partition = functools.partial(_release, parameter.partition, parameter)
                parameter.all_gather_coalesced = functools.partial(_fetch, parameter.all_gather_coalesced)
                parameter.all_gather = functools.partial(_gather_persistent, parameter.all_gather)
            parameter._gathers_bytes = is_plain


def _has_own_gather(parameter: nn.Parameter) -> bool:
    """NVMe, hpZ, and a DeepSpeed that has our diff for the scales."""
    return bool(parameter.nvme_swapper or parameter.ds_zero_param_process_group or hasattr(parameter, "ds_scales"))


def can_gather(parameters: Sequence[nn.Parameter]) -> bool:
    return bool(parameters) and all(vars(each).get("_gathers_bytes") for each in parameters)


def _fetch(stock: Proceed, params: Iterable[nn.Parameter], *args: object, **kwargs: object) -> object:
    params = list(params)
    if args or any(kwargs.values()) or not can_gather(params) or len(params) + len(zero3_scales.released(params)) < 2:
        return stock(params, *args, **kwargs)  # One tensor needs no copy.
    return _Gather(params)


class _Gather:
    """The handle that the coordinator expects of a gather in flight."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        from deepspeed import comm
        from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

        self.parameters = sorted(parameters, key=lambda each: each.ds_id)  # A set's order differs among ranks.
        self.parameters += zero3_scales.released(self.parameters)
        group, device = parameters[0].ds_process_group, parameters[0].device
        self.parts = [_as_sent(each, device) for each in self.parameters]
        self.lengths = [part.nbytes for part in self.parts]
        self.table: Tensor | None = torch.empty(group.size(), sum(self.lengths), dtype=torch.uint8, device=device)
        own = torch.cat([part.view(torch.uint8) for part in self.parts], out=self.table[group.rank()])
        self.work = comm.allgather_fn(self.table.view(-1), own, group=group, async_op=True)
        for parameter in self.parameters:
            parameter.ds_status = ZeroParamStatus.INFLIGHT

    @torch.no_grad()
    def wait(self, **options: object) -> None:
        if self.table is None:
            return
        table, self.table = self.table, None
        self.work.wait()
        # Not views of one buffer: a view that autograd keeps of a small parameter would keep them all.
        wholes = [table.new_empty(len(table), length) for length in self.lengths]
        torch.split_with_sizes_copy(table, self.lengths, dim=1, out=wholes)
        _outlive_stream([table])
        with _as_plain_tensors():
            for parameter, part, whole in zip(self.parameters, self.parts, wholes, strict=True):
                values = whole.view(part.dtype)
                if values.numel() > parameter.ds_numel:
                    values = values.view(-1)[: parameter.ds_numel]
                parameter.data = values.view(parameter.ds_shape).to(parameter.ds_tensor.dtype)
                parameter.ds_status = type(parameter.ds_status).AVAILABLE
        self.work, self.parts = None, []


def _as_sent(parameter: nn.Parameter, device: torch.device) -> Tensor:
    """DeepSpeed's autocast names a dtype to send."""
    return parameter.ds_tensor.to(device, vars(parameter).get("comm_dtype"))


def _outlive_stream(tensors: Sequence[Tensor]) -> None:
    """They were allocated on another stream, which must not get their memory back before this one is done."""
    if tensors[0].device.type != "cpu":
        stream = torch.get_device_module(tensors[0].device).current_stream()
        for tensor in tensors:
            tensor.record_stream(stream)


def _gather_persistent(stock: Proceed, param_list: list[nn.Parameter] | None = None, **options: object) -> object:
    """After each step the engine gathers these again, with a collective for each."""
    if param_list and not options and can_gather(param_list) and all(each.ds_persist for each in param_list):
        return gather_now(param_list)
    return stock(param_list, **options)


def gather_now(parameters: Iterable[nn.Parameter]) -> None:
    from deepspeed.accelerator import get_accelerator

    released = [each for each in parameters if each.ds_status.name == "NOT_AVAILABLE"]
    for bucket in _buckets(released):
        _Gather(bucket).wait()
    if not get_accelerator().resolves_data_dependency():
        get_accelerator().synchronize()  # As DeepSpeed's own does: its other streams go on to read the partitions.


def _buckets(parameters: list[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    start = size = 0
    for index, parameter in enumerate(parameters, 1):
        size += parameter.ds_numel * parameter.element_size()
        if size >= _BUCKET_BYTES or index == len(parameters):
            yield parameters[start:index]
            start, size = index, 0


def _release(stock: Proceed, parameter: nn.Parameter, *args: object, **options: object) -> None:
    """DeepSpeed's own spends most of its time on messages that it does not print."""
    if args or options.keys() - {"free_data"} or not options.get("free_data", True) or parameter.ds_active_sub_modules:
        return stock(*args, **options)
    status = type(parameter.ds_status)
    if parameter.ds_status is not status.AVAILABLE:
        return stock(**options)
    words = vars(parameter).get("_scale_words")
    tensors = [parameter] if words is None else [parameter, words]
    with _as_plain_tensors():
        _outlive_stream(tensors)
        for tensor in tensors:
            tensor.data, tensor.ds_status = tensor.new_empty(0), status.NOT_AVAILABLE


def _keep_if_in_use(
    stock: Proceed, parameter: nn.Parameter, param_list: list[nn.Parameter] | None = None, **options: object
) -> None:
    """`GatheredParameters` may end while a unit runs. DeepSpeed would refuse to release what that unit holds."""
    parameters = [parameter] if param_list is None else param_list
    stock([each for each in parameters if not each.ds_active_sub_modules], **options)
    for held in [each for each in parameters if each.ds_active_sub_modules and options.get("has_been_updated")]:
        users, held.ds_active_sub_modules = held.ds_active_sub_modules, set()
        stock([held], **options)
        held.all_gather()
        held.ds_active_sub_modules = users
