"""Merging gathers one layer at a time, and leaves the model sharded. It is refused once FSDP has wrapped the model."""

import functools

from torch import nn

from quantshard import errors
from quantshard.distributed import Rendezvous, wait_seconds
from quantshard.engines import access
from quantshard.engines.fsdp import common as fsdp
from quantshard.engines.sharding import load_group_of
from quantshard.engines.zero3 import partitions
from quantshard.lora.requantizing import WAY_OUT, refuse_lossy_merge
from quantshard.nn import quantized_weights
from quantshard.patching import Hook, Patch, Proceed, patcher

_TUNER = "peft.tuners.tuners_utils:BaseTuner"
_PURPOSE = "merge an adapter into a sharded model"
_WAIT_SECONDS = 45.0


def _merge(proceed: Proceed, self: nn.Module, adapter_names: list[str] | None = None) -> object:
    return _by_layer(proceed, self, functools.partial(refuse_lossy_merge, adapter_names=adapter_names))


def _unmerge(proceed: Proceed, self: nn.Module) -> object:
    return _by_layer(proceed, self, lambda layers: None)


def _by_layer(proceed: Proceed, self: nn.Module, check: Proceed) -> object:
    """Runs a merge or an unmerge, and gathers each layer for its turn. `check` sees the adapted layers beforehand."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [module for module in self.modules() if isinstance(module, BaseTunerLayer)]
    quantized = quantized_weights(nn.ModuleList(layers))
    for weight in (each for each in quantized if each.packing or each.is_stack):
        kind = f"{weight.format.name} weights" if weight.packing else "quantized experts"
        raise errors.UnsupportedSetupError(f"An adapter cannot be merged into {kind}; {WAY_OUT}")
    if any(map(fsdp.taken_weights, layers)):
        raise errors.UnsupportedSetupError(f"An adapter cannot be merged into weights that FSDP shards; {WAY_OUT}")
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    released = any(map(access.is_released, parameters))
    partitioned = list(filter(partitions.is_partitioned, parameters))
    if not released and not (partitioned and (quantized or _is_gathered_by_engine(partitioned))):
        check(layers)
        return proceed()
    if any(parameter.ds_status.name == "INFLIGHT" for parameter in partitioned):
        raise errors.UnsupportedSetupError(
            "ZeRO-3 is prefetching. Call engine.empty_partition_cache() before merging."
        )
    timeout = 0 if released else wait_seconds() or _WAIT_SECONDS
    all_ranks_merge = Rendezvous(_PURPOSE, load_group_of(parameters)).exchange(_PURPOSE, True, timeout=timeout)
    check(layers)
    if not all_ranks_merge:
        return proceed()  # The script has gathered the model, and merges on this rank alone.
    with patcher.wrapping_each(
        (layer, method, functools.partial(_call_gathered, layer, _has_released(layer)))
        for layer in layers
        for method in ("merge", "unmerge")
    ):
        return proceed()


def _is_gathered_by_engine(parameters: list[nn.Parameter]) -> bool:
    """Whether ZeRO-3 itself has left these gathered, as after a forward pass, and not the script.

    Only newer DeepSpeed releases mark the parameters inside a script's `GatheredParameters` block.
    """
    from deepspeed.runtime.zero import partition_parameters

    mark = getattr(partition_parameters, "DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR", None)
    return mark is not None and not any(getattr(parameter, mark, 0) for parameter in parameters)


def _has_released(layer: nn.Module) -> bool:
    """Whether this rank holds only a shard of any of the layer's parameters."""
    return any(map(access.is_released, layer.parameters()))


def _call_gathered(layer: nn.Module, was_released: bool, method: Proceed, *args: object, **kwargs: object) -> object:
    """Calls a layer's `merge` or `unmerge` with its parameters gathered, and shards the result again."""
    if was_released and not _has_released(layer):  # Other code has gathered it, and will partition it again.
        return method(*args, **kwargs)
    with access.editable(layer):
        return method(*args, **kwargs)


PATCH = Patch(
    module=__name__,
    symptom="merge_and_unload fails on a size-0 tensor under ZeRO-3, and on a DTensor under FSDP2",
    links=("huggingface/trl#5975",),
    landed=("peft.tuners.tuners_utils:gather_layer_for_merge",),
    hooks=(
        Hook(f"{_TUNER}.merge_adapter", _merge),
        Hook(f"{_TUNER}.unmerge_adapter", _unmerge),
        Hook(f"{_TUNER}.merge_and_unload", _merge, "peft>=0.18"),
        Hook("peft.tuners:*Model.merge_and_unload", _merge, "peft<0.18"),
    ),
)
