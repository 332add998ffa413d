"""Reports a quantized model that is loaded unsharded for an engine: during the load, or else when the engine starts.

These hooks are installed whichever patches are, because a patch that is off is one of the causes.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from quantshard import errors
from quantshard.distributed import is_shard, materialize
from quantshard.engines import access
from quantshard.engines.fsdp import common as fsdp, fsdp1, fsdp2
from quantshard.engines.sharding import register_sharded_model, was_sharded, with_scales
from quantshard.engines.zero3 import engine as zero3
from quantshard.formats import format_for, format_names, has_packed, is_packed
from quantshard.loading.from_pretrained import FROM_PRETRAINED, PREPROCESS
from quantshard.loading.load import current_load
from quantshard.nn import PackedLinear
from quantshard.patching import Hook, Proceed, after, before, fallback, patcher, requirements, scope

# The attribute that holds the reason. It is a plain string on every module, because an engine may get any part of the
# model, or a copy, and a pickle must open without quantshard.
_WHY = "_why_loaded_whole"
_NO_WARNING = ""
_PACKING_PATCH = "shard_quantized_checkpoints"
_NO_ENGINE = "no engine"
_UNSEEN = "from_pretrained did not load it while the patches were on. Call quantshard.apply_patches() before the load."
_NO_ZERO3 = (
    "ZeRO-3 was not configured at the load. Before from_pretrained, create TrainingArguments(deepspeed=...), an "
    "Accelerator with zero3_init_flag: true, or an HfDeepSpeedConfig that stays alive."
)
_NO_FSDP = (
    "FSDP's cpu_ram_efficient_loading was off at the load. Turn it on, and create the TrainingArguments or the "
    "Accelerator before from_pretrained. If you call FSDP yourself, load inside `with quantshard.load_shares(mesh):`."
)


_fsdp_arguments: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _first_rank_of(group: dist.ProcessGroup | None) -> int:
    return 0 if group is None else dist.get_global_rank(group, 0)


def first_to_load() -> int:
    """The lowest global rank that takes part in the current load."""
    chosen = fsdp.chosen_group.get()
    return _first_rank_of(chosen and chosen.load_group)


def _report(why: str, engine: str, first_rank: int) -> None:
    """Warns or raises with the reason `why`. If that is a general one, a patch that is off is named instead."""
    if why in (_NO_ENGINE, _UNSEEN):
        why = fallback.obstacle(engine) or {_NO_ENGINE: _NO_ZERO3 if engine == "ZeRO-3" else _NO_FSDP}.get(why, why)
    fallback.report(why, first_rank)


def _note_arguments(self: Any) -> None:
    """Remembers `TrainingArguments` that ask for FSDP. Under torchrun, nothing else shows that before the load."""
    if self.fsdp and "no_shard" not in f"{self.fsdp}{self.fsdp_config}".lower():
        _fsdp_arguments[id(self)] = self


def _expected_engine() -> str | None:
    """The name of the engine that this job is set up for, if there is one."""
    if zero3.is_in_use():
        return "ZeRO-3"
    expects_fsdp = _fsdp_arguments or fsdp.is_launched() or fsdp.FSDP.is_configured()
    return fsdp.version_in_use() if expects_fsdp and "NO_SHARD" not in fsdp.strategy() else None


def _why_unsharded(config: Any) -> str:
    """Why the current load, with this quantization config, is not sharded. Empty if that needs no warning."""
    load = current_load.get()
    if scope.is_disabled() or (load and (load.engine or load.self_distributed)):
        return _NO_WARNING
    if (quant_format := format_for(vars(config))) is None:
        method = getattr(config.quant_method, "value", config.quant_method)
        return f"{method} weights are not sharded while loading. Only {format_names()} weights are."
    if load and load.unsupported_reason:
        return load.unsupported_reason
    if not quant_format.has_own_layers and _PACKING_PATCH in patcher.left_out:
        return patcher.left_out[_PACKING_PATCH]
    is_configured = access.is_any_configured() and not fsdp.chosen_group.get()
    if is_configured and not fallback.obstacle("ZeRO-3" if zero3.ZERO3.is_configured() else "FSDP"):
        return _NO_WARNING  # The patch has landed, so the libraries shard the load themselves.
    return _NO_ENGINE


def _check_load(self: Any, model: nn.Module) -> None:
    """Reports an unsharded load if an engine is expected. Otherwise stores the reason, in case one starts later."""
    why = _why_unsharded(self.quantization_config)
    if why and fallback.has_peers() and (engine := _expected_engine()):
        _report(why, engine, first_to_load())
        why = _NO_WARNING
    for module in model.modules():
        vars(module)[_WHY] = why


def _from_pretrained(proceed: Proceed) -> object:
    """Reports an unquantized model that is loaded inside `load_shares`."""
    model = proceed()
    loaded = model[0] if isinstance(model, tuple) else model
    if fsdp.chosen_group.get() and not scope.is_disabled() and _WHY not in vars(loaded):
        fallback.report("load_shares shards only quantized models. Pass a quantization_config.", first_to_load())
    return model


def _check_engine_input(roots: list[nn.Module], engine: str, first_rank: int = 0) -> None:
    """Registers the quantized models that an engine is about to shard, and reports any that was loaded unsharded."""
    for root in filter(has_packed, roots):
        register_sharded_model(root)
    modules = [module for root in roots for module in root.modules()]
    for module in modules if fallback.has_peers() else ():
        why = vars(module).get(_WHY, _NO_WARNING if isinstance(module, PackedLinear) else None)
        if why is None and is_packed(module) and not any(map(access.is_sharded, module._parameters.values())):
            why = _UNSEEN
        if why:
            return _report(why, engine, first_rank)


def _check_fsdp_input(
    roots: list[nn.Module], parameters: Iterable[nn.Parameter], engine: str, first_rank: int
) -> None:
    """The same for FSDP. If this version of FSDP is not patched, it cannot take shards, so they are gathered."""
    _check_engine_input(roots, engine, first_rank)
    if (obstacle := fallback.obstacle(engine)) and (shards := list(filter(is_shard, parameters))):
        fallback.report(obstacle, first_rank)
        materialize(with_scales(shards), None)


def _start_zero3(self: Any, model: nn.Module) -> None:
    if self.zero_optimization_partition_weights():
        _check_engine_input([model], "ZeRO-3")


def _start_fsdp1(module: nn.Module, process_group: object, sharding_strategy: Any) -> None:
    is_sharding = getattr(sharding_strategy, "name", None) != "NO_SHARD"
    first_rank = _first_rank_of(process_group if isinstance(process_group, dist.ProcessGroup) else None)
    _check_fsdp_input([module] if is_sharding else [], module.parameters(), "FSDP1", first_rank)


def _start_fsdp2(params: Any, mesh_info: Any, mp_policy: Any, modules: Any = (), module: Any = None) -> None:
    is_cast = any(is_packed(each) and mp_policy.param_dtype not in (None, each.dtype) for each in params)
    if is_cast and not requirements.is_installed(requirements.FSDP2_TORCH):
        raise errors.UnsupportedSetupError(
            f"FSDP2's mixed precision would cast this model's packed bytes. Upgrade to {requirements.FSDP2_TORCH}, "
            f"or load with bnb_4bit_quant_storage={mp_policy.param_dtype}."
        )
    is_sharding, first_rank = getattr(mesh_info, "shard_mesh_size", 1) > 1, int(mesh_info.mesh.mesh.min())
    _check_fsdp_input((modules or [module]) if is_sharding else [], params, "FSDP2", first_rank)


def _start_ddp(module: nn.Module) -> None:
    """Reports a model that was loaded in shards for an engine, and is replicated after all."""
    if fallback.has_peers() and was_sharded(module) and not fsdp.taken_weights(module):
        fallback.warn_or_refuse(
            "this model was loaded in shards, but runs under DDP, so every rank holds it whole. On CPUs, Trainer and "
            "accelerate use DDP whatever their FSDP settings say: use ZeRO-3, or call fully_shard yourself. If DDP is "
            "meant, load the model inside `with quantshard.disabled():`."
        )


HOOKS = (
    after("transformers.training_args:TrainingArguments.__post_init__", _note_arguments),
    after(PREPROCESS, _check_load),
    Hook(FROM_PRETRAINED, _from_pretrained),
    before(zero3.CONFIGURE_MODEL, _start_zero3, "deepspeed"),
    before("torch.nn.parallel:DistributedDataParallel.__init__", _start_ddp),
    before(fsdp1.WRAPPER, _start_fsdp1),
    before(fsdp2.UNIT, _start_fsdp2, "torch>=2.6"),
    before("torch.distributed._composable.fsdp._fsdp_param_group:FSDPParamGroup.__init__", _start_fsdp2, "torch<2.6"),
)
"""These are the innermost wrappers, so they see the model after the patches have handled it."""
