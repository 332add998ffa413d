"""A 4-bit weight's scales are partitioned, gathered and released with it.

They become a ZeRO-3 parameter that belongs to no module, so parameter lists and checkpoints keep their keys.
"""

import functools
from collections.abc import Iterable
from typing import Any

from quantshard.patch import Hook, Original, Patch
from quantshard.sharding import packed
from quantshard.sharding.access import read_whole
from quantshard.sharding.scales import attach, scales_in
from quantshard.sharding.share import as_words

_INIT = "deepspeed.runtime.zero.partition_parameters:Init"


def _scales_of(parameters: Iterable[Any]) -> list[Any]:
    return [scales.words for parameter in parameters if (scales := scales_in(packed.quant_state(parameter)))]


def _released_scales(parameters: Iterable[Any]) -> list[Any]:
    return [words for words in _scales_of(parameters) if words.ds_status.name == "NOT_AVAILABLE"]


def _fetch(gather: Original, params: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
    params = list(params)
    return gather(params + _released_scales(params), *args, **kwargs)


def _gather(gather: Original, params: Any, *args: Any, **kwargs: Any) -> Any:
    """Given several tensors, older DeepSpeed waits only for the last, and gloo may finish that one first."""
    for words in _released_scales(params):
        gather([words])
    return gather(params, *args, **kwargs)


def _partition(partition: Original, params: Iterable[Any], *args: Any, **kwargs: Any) -> None:
    partition(params, *args, **kwargs)
    # Scales change only through `write_scales`, which stores them itself.
    if scales := [words for words in _scales_of(params) if words.ds_status.name == "AVAILABLE"]:
        partition(scales)


def _convert_parameter(original: Original, init: Any, param: Any) -> None:
    original(init, param)
    # On the instances, so that a model keeps working after `remove_patches()`. Any parameter may lead a gather.
    param.all_gather_coalesced = functools.partial(_fetch, param.all_gather_coalesced)
    if "_all_gather" not in vars(init):
        init._all_gather = functools.partial(_gather, init._all_gather)
        init._partition = functools.partial(_partition, init._partition)


def _partition_new_parameter(original: Original, init: Any, param: Any) -> None:
    original(init, param)
    state: Any = packed.quant_state(param)
    if state is None or scales_in(state) or hasattr(init, "mics_comm_groups"):  # MiCS has a gather of its own.
        return
    words = as_words(state.absmax.to(param.device), param.dtype, 4 * init.dp_world_size)
    home = init.remote_device
    init.remote_device = "cpu" if home == "nvme" else home  # They would take as many swap buffers as the weights.
    try:
        original(init, attach(state, words).words)
    finally:
        init.remote_device = home


def _module_state_dict(original: Original, engine: Any, *args: Any, **kwargs: Any) -> Any:
    """Each rank's checkpoint file has the whole scales, as it does unpatched."""
    state_dict = original(engine, *args, **kwargs)
    if getattr(engine, "_curr_ckpt_path", None) is not None:  # Only then is every rank known to be here.
        for prefix, layer in packed.quantized_layers(engine.module):
            key, state = f"{prefix}weight.absmax", packed.layer_state(layer)
            if key in state_dict and (scales := scales_in(state)):
                state_dict[key] = scales.decode(read_whole(scales.words)).to("cpu", copy=True)
    return state_dict


PATCH = Patch(
    id="zero3_shard_scales",
    library="deepspeed",
    symptom="Under ZeRO-3, every rank keeps all 4-bit scales",
    needs=("bitsandbytes",),
    requires=("checkpoint_scales", "save_gathered_model"),
    uses=(f"{_INIT}._all_gather", f"{_INIT}._partition"),
    landed="deepspeed.runtime.zero.partition_parameters:Init.partition_quant_state",
    hooks=(
        Hook(f"{_INIT}._convert_to_deepspeed_param", _convert_parameter, ("param",)),
        Hook(f"{_INIT}._zero_init_param", _partition_new_parameter, ("param",)),
        Hook("deepspeed.runtime.engine:DeepSpeedEngine.module_state_dict", _module_state_dict),
    ),
)
