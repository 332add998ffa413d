"""FSDP jobs on a rank."""

import os
import unittest

import peft
import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState

from tests.support import jobs


def configure(version, efficient=True, below_the_floor=False):
    """What `accelerate launch` sets up. On the CPU accelerate would fall back to DDP, so it is told otherwise."""
    if version == 2 and torch.__version__ < "2.8" and not below_the_floor:
        raise unittest.SkipTest("FSDP2 needs torch>=2.8")
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION=str(version))
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = str(efficient)
    if jobs.DEVICE == "cpu":
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        PartialState(cpu=True)
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU


def accelerator(version, efficient=True, mixed_precision="no", parallelism=None, below_the_floor=False, **options):
    configure(version, efficient, below_the_floor)
    if version == 1:
        options = {"sharding_strategy": "FULL_SHARD", "use_orig_params": False, **options}
    else:
        options = {"fsdp_version": 2, "reshard_after_forward": True, **options}
    # FSDP1's sync_module_states, which the flag turns on, needs a GPU.
    flag = efficient and (version == 2 or jobs.DEVICE == "cuda")
    plugin = FullyShardedDataParallelPlugin(
        auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=flag, **options
    )
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = str(efficient)
    extra = {"parallelism_config": parallelism} if parallelism else {}
    result = Accelerator(fsdp_plugin=plugin, mixed_precision=mixed_precision, **extra)
    assert result.distributed_type == DistributedType.FSDP
    return result


def prepare(accelerator, model, optimizer=torch.optim.SGD):
    if getattr(accelerator, "is_fsdp2", False):
        model, optimizer = accelerator.prepare(model, optimizer(jobs.trainable(model), lr=0.05))
    else:
        if not accelerator.state.fsdp_plugin.use_orig_params:
            accelerator.state.fsdp_plugin.auto_wrap_policy = peft.utils.other.fsdp_auto_wrap_policy(model)
        model = accelerator.prepare(model)
        optimizer = accelerator.prepare(optimizer(jobs.trainable(model), lr=0.05))
    assert is_sharded(model) or torch.distributed.get_world_size() == 1
    return model, optimizer


def is_sharded(model):
    if hasattr(model, "_fsdp_wrapped_module"):
        flat = [unit._flat_param for unit in model.fsdp_modules(model) if unit._flat_param is not None]
        return all(part.numel() < part._unpadded_unsharded_size.numel() for part in flat)
    return any(hasattr(parameter, "placements") for parameter in model.parameters())


def train_both(build, version, steps=2, **options):
    """The losses of `build()` under FSDP, and unsharded."""
    reference = jobs.train_plainly(build(), steps)
    engine = accelerator(version, **options)
    model, optimizer = prepare(engine, build())
    return jobs.train_plainly(model, steps, optimizer, engine.backward), reference


def by_hand(model, version, **options):
    """Shards a model with an adapter through torch's own API, without accelerate."""
    from torch.distributed import fsdp

    if version == 1:
        device = torch.device(jobs.DEVICE, torch.cuda.current_device() if jobs.DEVICE == "cuda" else None)
        policy = peft.utils.other.fsdp_auto_wrap_policy(model)
        return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device, **options)
    for module in (*model.get_base_model().model.layers, model):
        fsdp.fully_shard(module, **options)
    return model
