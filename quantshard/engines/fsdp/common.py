"""What FSDP1 and FSDP2 have in common: how accelerate configures them, and what they need of a packed layer."""

import functools
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from quantshard import errors
from quantshard.distributed import (
    Shard,
    ShardGroup,
    as_bytes,
    broadcast_from_rank0,
    devices_in,
    local_shard,
    materialize,
    own_device,
    reinterpret_as,
    set_shard,
)
from quantshard.engines.base import Engine
from quantshard.engines.sharding import scales_of
from quantshard.engines.zero3.engine import ZERO3
from quantshard.formats import ALIGNMENT, Format, ScaleBuffer, format_owning, is_packed
from quantshard.nn import QuantizedWeight, quantized_weights
from quantshard.patching import fallback

SCALES_MODULE = "_scales"
_NUMBERED_STRATEGIES = {"3": "NO_SHARD", "4": "HYBRID_SHARD", "5": "HYBRID_SHARD_ZERO2"}

Slot = tuple[nn.Module, str, nn.Parameter]
"""A parameter, after the module that owns it and its name there."""

chosen_group: ContextVar[ShardGroup | None] = ContextVar("quantshard_chosen_group", default=None)
"""The group that `load_shares` has chosen, for a script that calls FSDP itself."""


def _env_flag(name: str) -> bool:
    from transformers.utils import strtobool

    return bool(strtobool(os.environ.get(name) or "0"))


def is_launched() -> bool:
    """Whether `accelerate launch` or Trainer has turned FSDP on."""
    return _env_flag("ACCELERATE_USE_FSDP")


def is_in_use() -> bool:
    """Whether anything says that this job uses FSDP, with or without a sharded load."""
    return is_launched() or "FSDP_CPU_RAM_EFFICIENT_LOADING" in os.environ or chosen_group.get() is not None


def _accelerate_setting(name: str) -> Any:
    """An entry of accelerate's global state, or None if that has not been set up."""
    state = sys.modules.get("accelerate.state")
    return state and state.AcceleratorState._shared_state.get(name)


def version_in_use() -> str:
    """The name "FSDP1" or "FSDP2", or just "FSDP" until the script or its launcher has chosen."""
    version = getattr(_accelerate_setting("fsdp_plugin"), "fsdp_version", os.getenv("FSDP_VERSION"))
    return f"FSDP{version}" if str(version) in ("1", "2") else "FSDP"


def strategy() -> str:
    """The sharding strategy in capitals, to search in: accelerate has two settings for it, which are joined."""
    if (plugin := _accelerate_setting("fsdp_plugin")) is None:
        name = os.getenv("FSDP_SHARDING_STRATEGY", "") + os.getenv("FSDP_RESHARD_AFTER_FORWARD", "")
        return _NUMBERED_STRATEGIES.get(name[:1], name.upper())
    return f"{plugin.sharding_strategy}{getattr(plugin, 'reshard_after_forward', '')}".upper()


class Fsdp(Engine):
    """FSDP of either version. A load must suit either, since Trainer makes its FSDP plugin only afterwards."""

    name = "FSDP"

    def is_configured(self) -> bool:
        """Whether a sharded load is asked for, and ZeRO-3 is not.

        transformers' `is_fsdp_enabled` also wants ACCELERATE_USE_FSDP, which Trainer under torchrun does not set.
        """
        is_asked_for = chosen_group.get() is not None or _env_flag("FSDP_CPU_RAM_EFFICIENT_LOADING")
        return is_asked_for and not ZERO3.is_configured()

    def unsupported_reason(self, quant_format: Format, device_map: object) -> str | None:
        if obstacle := fallback.obstacle(version_in_use()):
            return obstacle
        if not dist.is_initialized():
            return "the ranks have no process group yet. Create the Accelerator or TrainingArguments before the load."
        _require_plain_weight(quant_format)
        if devices_in(device_map or own_device()) != {own_device()}:
            return "its device is not this rank's own. Leave device_map out."
        return None

    def open_group(self) -> ShardGroup:
        """The group that FSDP is expected to shard over. If it picks another, each unit is resharded then."""
        if chosen := chosen_group.get():
            return chosen
        if (plugin := _accelerate_setting("fsdp_plugin")) is None:
            offloads = _env_flag("FSDP_OFFLOAD_PARAMS")
        else:
            offload = plugin.cpu_offload
            offloads = getattr(offload, "offload_params", type(offload).__name__ == "CPUOffloadPolicy")

        world, parallelism = dist.get_world_size(), _accelerate_setting("parallelism_config")
        if "HYBRID" in strategy():
            size = int(os.environ.get("LOCAL_WORLD_SIZE", world))
        else:
            replicas = getattr(parallelism, "dp_replicate_size", os.getenv("PARALLELISM_CONFIG_DP_REPLICATE_SIZE"))
            size = world // int(replicas or 1)
        device = own_device()
        home = torch.device("cpu") if offloads else device
        ranks = None if size in (1, world) else _subgroup(dist.group.WORLD, size)
        return ShardGroup(dist.get_rank() % size, size, device, home, whole_rows=True, process_group=ranks)


FSDP = Fsdp()


def group_for(ranks: Any) -> ShardGroup:
    """The group that `fully_shard` shards over, given a device mesh (its last dimension) or a process group."""
    if not dist.is_initialized():
        raise errors.UnsupportedSetupError("load_shares needs the ranks: call init_process_group or fabric.launch.")
    is_mesh, ranks = hasattr(ranks, "get_coordinate"), dist.group.WORLD if ranks is None else ranks
    if not (ranks.get_coordinate() is not None if is_mesh else isinstance(ranks, dist.ProcessGroup)):
        raise errors.UnsupportedSetupError(
            f"load_shares takes a DeviceMesh or a ProcessGroup that has rank {dist.get_rank()} in it, not {ranks!r}."
        )
    shards = ranks.get_group(ranks.ndim - 1) if is_mesh else ranks
    device, load_group = own_device(), None if ranks.size() == dist.get_world_size() else shards
    return ShardGroup(dist.get_rank(shards), shards.size(), device, device, True, shards, load_group)


@functools.cache
def _subgroup(world: dist.ProcessGroup, size: int) -> dist.ProcessGroup:
    """This rank's group of `size` consecutive ranks. `world` is only the cache's key."""
    return dist.new_subgroups(size)[0]


def _require_plain_weight(quant_format: Format) -> None:
    """Refuse a format whose layers cannot compute with a plain tensor, which is what FSDP gives them."""
    if not quant_format.takes_plain_weight:
        raise errors.UnsupportedSetupError(
            f"FSDP cannot shard {quant_format.name} weights. Use load_in_4bit=True, or DeepSpeed ZeRO-3. For a model "
            "that FSDP will not wrap, load it inside `with quantshard.disabled():`."
        )


def slots(root: nn.Module) -> Iterator[Slot]:
    """(module, name, parameter) for the parameters below `root`, outside nested FSDP1 units."""
    for name, parameter in root._parameters.items():
        if parameter is not None and not getattr(parameter, "_fsdp_flattened", False):
            yield root, name, parameter
    for child in root.children():
        if not hasattr(child, "_fsdp_wrapped_module"):
            yield from slots(child)


EMBEDDING_GETTERS = ("get_input_embeddings", "get_output_embeddings")


def embeddings(model: nn.Module) -> list[nn.Module]:
    """The model's input and output embeddings, if it has them."""
    try:
        return [layer for name in EMBEDDING_GETTERS if (layer := getattr(model, name)()) is not None]
    except (AttributeError, NotImplementedError):
        return []


def uses(*modules: nn.Module) -> Counter[nn.Parameter]:
    """Under how many names each parameter appears."""
    return Counter(p for module in modules for _, p in module.named_parameters(remove_duplicate=False))


def holds_bytes(module: nn.Module, parameter: Tensor) -> bool:
    """Whether the parameter is raw bytes that must never be cast: a packed weight, or its scales."""
    return is_packed(parameter) or isinstance(module, ScaleBuffer)


def taken_weights(model: nn.Module) -> list[QuantizedWeight]:
    """The quantized weights that FSDP of either version has sharded."""
    weights = quantized_weights(model)
    return [each for each in weights if hasattr(each.module, "_in_fsdp") or hasattr(each.tensor, "placements")]


def prepare_layer(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Ready a quantized layer for FSDP, which makes its weight a plain tensor. Refuses what cannot work."""
    if (quant_format := format_owning(parameter)) is None:
        return
    _require_plain_weight(quant_format)
    if not quant_format.is_packed(parameter):
        raise errors.UnsupportedSetupError(
            f"FSDP was applied to {quant_format.name} layers before they were quantized, as distributed_config does. "
            "Configure FSDP through accelerate or Trainer instead, or call fully_shard after from_pretrained."
        )
    module._in_fsdp = True
    if name == "weight":
        module._register_load_state_dict_pre_hook(functools.partial(_ignore_scales, quant_format))
        quant_format.prepare(module, plain_weight=True)


def _ignore_scales(quant_format: Format, state_dict: dict[str, Tensor], prefix: str, *args: object) -> None:
    """Drop a layer's scales from a state dict that is being loaded. The layer saves them, but cannot load them."""
    for suffix in quant_format.suffixes:
        state_dict.pop(prefix + suffix, None)


def sync_replicas(shards: list[Tensor], replicas: dist.ProcessGroup, device: torch.device) -> None:
    """Copy the first replica's shards to the other replicas, under hybrid sharding.

    Replicas that drew different random adapters would get equal updates, and so stay different for good.
    """
    for shard in (each for each in shards if not each.is_meta):
        shard.data.copy_(broadcast_from_rank0(shard, device, load_group=replicas))


def add_scales(weights: list[Slot]) -> list[tuple[nn.Module, str, ScaleBuffer]]:
    """Give each weight's layer a child module with its scales, so that FSDP shards those too."""
    added = []
    for module, name, weight in weights:
        scales = scales_of(weight)
        if scales is None or scales.in_engine:
            continue
        if shard := local_shard(scales.tensor):
            words, own = scales.move_to(torch.empty(0)), as_bytes(shard.local)
            set_shard(words.words, Shard(shard.group, torch.Size([len(own) * shard.group.size]), own))
        else:
            materialize([scales.tensor], None)
            words = scales.move_to(reinterpret_as(scales.tensor, torch.uint8, ALIGNMENT).to(weight.device))
        module.add_module(name + SCALES_MODULE, words)
        added.append((module, name + SCALES_MODULE, words))
    return added
