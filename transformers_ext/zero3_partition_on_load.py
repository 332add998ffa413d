"""Under ZeRO-3, each rank keeps only its shard of a quantized model while loading, as `zero.Init` does for floats."""

import functools
import os
from typing import Any

from torch import nn

from quantshard.distributed import ShardedParameter, materialize
from quantshard.engines.sharding import barrier_before_engine, with_scales
from quantshard.engines.zero3 import engine as zero3, repeated_init
from quantshard.loading.from_pretrained import FROM_PRETRAINED, load_for
from quantshard.nn import prepare_layers
from quantshard.patching import Hook, Patch, Proceed, after, before, patcher, scope


def _init_distributed() -> None:
    """Creates the process group before the load, so that a rank that fails early can tell the others."""
    is_launched = {"RANK", "LOCAL_RANK", "MASTER_ADDR"} <= set(os.environ)
    if is_launched and zero3.ZERO3.is_configured() and not scope.is_disabled():
        import deepspeed

        if not deepspeed.comm.is_initialized():
            deepspeed.init_distributed()


def _start_engine(proceed: Proceed, self: nn.Module) -> None:
    # On the instance, so that this wrapper is outside all other patches' wrappers, whenever they were installed.
    with patcher.wrapping(self, "_configure_distributed_model", functools.partial(_configure_model, self)):
        proceed()


def _configure_model(engine: nn.Module, configure: Proceed, model: nn.Module) -> None:
    """Turns the loaded shards into ZeRO-3's partitions, or gathers them if the engine is not at stage 3."""
    sharded = [parameter for parameter in model.parameters() if isinstance(parameter, ShardedParameter)]
    barrier_before_engine(model)
    if not (sharded and engine.zero_optimization_partition_weights()):
        materialize(with_scales(sharded), "train without ZeRO-3")
        return configure(model)
    zero3.withdraw_claims(sharded)
    with zero3.as_integers(sharded), patcher.wrapping(model, "to", lambda *args: model):  # ZeRO-3 moves the rest.
        configure(model)
    prepare_layers(model)
    zero3.adopt(sharded)


def _unshard_modules_to_save(self: nn.Module) -> None:
    """Gathers peft's copy of a sharded module, as peft does under ZeRO-3, so that one rank can save the adapter."""
    materialize((p for p in self.modules_to_save.parameters() if hasattr(p, "ds_id")), "copy a sharded module")


def _put_shards_first(self: Any) -> None:
    """Moves our shards to the front of the list, because DeepSpeed gathers it with the first parameter's method."""
    if self.enabled:
        self.params.sort(key=lambda parameter: not isinstance(parameter, ShardedParameter))


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3, every rank loads the whole quantized model",
    links=("huggingface/transformers#30663", "deepspeedai/DeepSpeed#5575", "huggingface/transformers#30770"),
    needs=("deepspeed",),
    optional=("bitsandbytes",),
    uses=(
        zero3.CONFIGURE_MODEL,
        *(f"{zero3.PARTITIONING}:Init.{name}" for name in ("_convert_to_deepspeed_param", "_zero_init_param")),
        "deepspeed.runtime.swap_tensor.partitioned_param_swapper:PartitionedParamStatus",
    ),
    landed=("transformers.integrations.sharded_loading:ShardedLoader",),
    hooks=(
        *load_for(zero3.ZERO3, scales_patch="zero3_shard_scales"),
        *repeated_init.HOOKS,
        before(FROM_PRETRAINED, _init_distributed),
        Hook("deepspeed.runtime.engine:DeepSpeedEngine.__init__", _start_engine),
        after("peft.utils.other:ModulesToSaveWrapper.update", _unshard_modules_to_save, "peft"),
        after(f"{zero3.PARTITIONING}:GatheredParameters.__init__", _put_shards_first),
    ),
)
