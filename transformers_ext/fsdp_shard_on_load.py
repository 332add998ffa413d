"""With `cpu_ram_efficient_loading`, keep only this rank's share of a 4-bit model until FSDP takes it."""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist

from quantshard.errors import UnsupportedSetupError
from quantshard.ledger import is_applied
from quantshard.log import warn_once
from quantshard.patch import Hook, Original, Patch
from quantshard.sharding.share import ShardGroup
from transformers_ext import _from_pretrained, _loader_v4, _loader_v5
from transformers_ext._engines import devices_in, env_flag, fsdp_loads_efficiently, own_device
from transformers_ext._load import Sharder, current_load, is_bitsandbytes, warn_not_sharded


def _choose_sharder(original: Original, quantizer: Any, *args: Any, **kwargs: Any) -> Any:
    load = current_load.get()
    if not (load and load.together and fsdp_loads_efficiently()):
        return original(quantizer, *args, **kwargs)
    if not is_bitsandbytes(quantizer):
        warn_not_sharded(quantizer)
    elif not dist.is_initialized():
        warn_once("this load is not sharded: create the Accelerator or TrainingArguments before from_pretrained.")
    elif quantizer.quantization_config.load_in_8bit:
        raise UnsupportedSetupError(
            "FSDP cannot shard 8-bit bitsandbytes weights. Use load_in_4bit=True, or DeepSpeed ZeRO-3. For a model "
            "that FSDP will not wrap, load it inside `with quantshard.disabled():`."
        )
    elif devices_in(kwargs.get("device_map") or own_device()) != {own_device()}:
        warn_once("this load is not sharded, as its device is not this rank's own. Leave device_map out.")
    else:
        load.make_sharder = _make_sharder
    return original(quantizer, *args, **kwargs)


def _make_sharder() -> Sharder:
    """Trainer makes its plugin after the load, so this is a forecast. If FSDP cuts otherwise, it regroups."""
    from accelerate.state import AcceleratorState

    state = AcceleratorState._shared_state
    plugin, parallelism = state.get("fsdp_plugin"), state.get("parallelism_config")
    if plugin is None:
        offloads = env_flag("FSDP_OFFLOAD_PARAMS")
        strategy = os.environ.get("FSDP_SHARDING_STRATEGY", "") + os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "")
    else:
        offload = plugin.cpu_offload
        offloads = getattr(offload, "offload_params", type(offload).__name__ == "CPUOffloadPolicy")
        strategy = f"{plugin.sharding_strategy}{getattr(plugin, 'reshard_after_forward', '')}"

    world = dist.get_world_size()
    if "HYBRID" in strategy.upper():
        size = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    else:
        replicas = getattr(parallelism, "dp_replicate_size", os.environ.get("PARALLELISM_CONFIG_DP_REPLICATE_SIZE"))
        size = world // int(replicas or 1)
    device = own_device()
    home = torch.device("cpu") if offloads else device
    process_group = None if size in (1, world) else _shard_group(dist.group.WORLD, size)
    group = ShardGroup(dist.get_rank() % size, size, device, home, whole_rows=True, process_group=process_group)
    return Sharder("FSDP", group, is_applied("fsdp_shard_scales"))


@functools.cache
def _shard_group(world: Any, size: int) -> Any:
    return dist.new_subgroups(size)[0]


PATCH = Patch(
    id="fsdp_shard_on_load",
    library="transformers",
    symptom="Under FSDP, every rank loads the whole quantized model despite cpu_ram_efficient_loading",
    links=("huggingface/transformers#31721", "huggingface/transformers#33154"),
    needs=("accelerate", "bitsandbytes"),
    fixed_in="transformers>=4.45,<5",
    requires=("fsdp1_packed_weights", "fsdp2_packed_weights"),
    landed="transformers.integrations.sharded_loading:FsdpLoader",
    hooks=(
        *_from_pretrained.HOOKS,
        *_loader_v4.HOOKS,
        *_loader_v5.HOOKS,
        Hook(_from_pretrained.PREPROCESS, _choose_sharder),
    ),
)
