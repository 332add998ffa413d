"""Merging gathers one layer at a time, and leaves the model sharded. Once FSDP has wrapped it, it is refused."""

import functools
from contextlib import ExitStack

from torch import nn

from quantshard import core, errors, ledger, log
from quantshard.core.rendezvous import Agreement, chosen_patience
from quantshard.engines import access, fsdp, partitions
from quantshard.patch import Hook, Patch, Proceed

_TUNER = "peft.tuners.tuners_utils:BaseTuner"
_PURPOSE = "merge an adapter into a sharded model"
_GATHERED_PATIENCE_SECONDS = 45.0
_RECIPE = "save the adapter, and merge it into the 16-bit base with `quantshard merge BASE ADAPTER OUT`."


def _merge(proceed: Proceed, self: nn.Module) -> object:
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [module for module in self.modules() if isinstance(module, BaseTunerLayer)]
    quantized = any(map(core.packed_layers, layers))
    for packed in core.packed_weights(nn.ModuleList(layers)):
        name = packed.packing.format_name
        raise errors.UnsupportedSetupError(f"An adapter cannot be merged into {name} weights; {_RECIPE}")
    if core.packed_stacks(nn.ModuleList(layers)):
        raise errors.UnsupportedSetupError(f"An adapter cannot be merged into quantized experts; {_RECIPE}")
    if any(map(fsdp.taken_layers, layers)):
        raise errors.UnsupportedSetupError(f"An adapter cannot be merged into weights that FSDP shards; {_RECIPE}")
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    released = any(map(access.is_released, parameters))
    partitioned = list(filter(partitions.is_partitioned, parameters))
    if not released and not (partitioned and (quantized or _engine_holds_whole(partitioned))):
        return proceed()
    if any(parameter.ds_status.name == "INFLIGHT" for parameter in partitioned):
        raise errors.UnsupportedSetupError(
            "ZeRO-3 is prefetching. Call engine.empty_partition_cache() before merging."
        )
    patience = 0 if released else chosen_patience() or _GATHERED_PATIENCE_SECONDS
    if not Agreement(_PURPOSE, core.team_of(parameters)).exchange(_PURPOSE, True, patience=patience):
        return proceed()  # The script has gathered the model, and merges on this rank alone.
    if quantized:
        log.warn_once(f"quantizing again after a merge can erase a small adapter. To keep it, {_RECIPE}")
    with ExitStack() as stack:
        for layer in layers:
            gathered = functools.partial(_gathered, layer, _has_released(layer))
            for method in ("merge", "unmerge"):
                stack.enter_context(ledger.wrapping(layer, method, gathered))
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
        Hook(f"{_TUNER}.unmerge_adapter", _merge),
        Hook(f"{_TUNER}.merge_and_unload", _merge, "peft>=0.18"),
        Hook("peft.tuners:*Model.merge_and_unload", _merge, "peft<0.18"),
    ),
)
