"""Merging gathers one layer at a time, and leaves the model sharded. Once FSDP has wrapped it, it is refused."""

import functools
from contextlib import ExitStack

from torch import nn

from quantshard import errors
from quantshard.distributed import Rendezvous, wait_seconds
from quantshard.engines import access
from quantshard.engines.fsdp import common as fsdp
from quantshard.engines.sharding import load_group_of
from quantshard.engines.zero3 import partitions
from quantshard.lora.requantizing import WAY_OUT, refuse_lossy_merge
from quantshard.nn import quantized_weights
from quantshard.patching import patcher
from quantshard.patching.patch import Hook, Patch, Proceed

_TUNER = "peft.tuners.tuners_utils:BaseTuner"
_PURPOSE = "merge an adapter into a sharded model"
_GATHERED_PATIENCE_SECONDS = 45.0


def _merge(proceed: Proceed, self: nn.Module, adapter_names: list[str] | None = None) -> object:
    return _by_layer(proceed, self, functools.partial(refuse_lossy_merge, adapter_names=adapter_names))


def _unmerge(proceed: Proceed, self: nn.Module) -> object:
    return _by_layer(proceed, self, lambda layers: None)


def _by_layer(proceed: Proceed, self: nn.Module, check: Proceed) -> object:
    """`check` gets the adapted layers before any is changed."""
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
    if not released and not (partitioned and (quantized or _engine_holds_whole(partitioned))):
        check(layers)
        return proceed()
    if any(parameter.ds_status.name == "INFLIGHT" for parameter in partitioned):
        raise errors.UnsupportedSetupError(
            "ZeRO-3 is prefetching. Call engine.empty_partition_cache() before merging."
        )
    patience = 0 if released else wait_seconds() or _GATHERED_PATIENCE_SECONDS
    is_together = Rendezvous(_PURPOSE, load_group_of(parameters)).exchange(_PURPOSE, True, patience=patience)
    check(layers)
    if not is_together:
        return proceed()  # The script has gathered the model, and merges on this rank alone.
    with ExitStack() as stack:
        for layer in layers:
            gathered = functools.partial(_gathered, layer, _has_released(layer))
            for method in ("merge", "unmerge"):
                stack.enter_context(patcher.wrapping(layer, method, gathered))
        return proceed()


def _engine_holds_whole(parameters: list[nn.Parameter]) -> bool:
    """As it may after a forward pass. Only newer DeepSpeed tells that from the script's `GatheredParameters`."""
    from deepspeed.runtime.zero import partition_parameters

    mark = getattr(partition_parameters, "DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR", None)
    return mark is not None and not any(getattr(parameter, mark, 0) for parameter in parameters)


def _has_released(layer: nn.Module) -> bool:
    return any(map(access.is_released, layer.parameters()))


def _gathered(layer: nn.Module, was_released: bool, method: Proceed, *args: object, **kwargs: object) -> object:
    if was_released and not _has_released(layer):  # Whoever has gathered it since also partitions it again.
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
