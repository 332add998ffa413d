"""Notices a quantized model that is loaded whole for an engine: at the load if it can, else when the engine takes it.

These hooks go in whichever patches do, since a patch that is off is one of the causes.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from quantshard import errors
from quantshard.distributed import is_shard, materialize
from quantshard.engines import access
from quantshard.engines.fsdp import common as fsdp
from quantshard.engines.fsdp import fsdp1, fsdp2
from quantshard.engines.sharded_models import register_sharded_model
from quantshard.engines.sharding import with_scales
from quantshard.engines.zero3 import engine as zero3
from quantshard.formats import format_for, format_names, has_packed, is_packed
from quantshard.loading.from_pretrained import FROM_PRETRAINED, PREPROCESS
from quantshard.loading.load import current_load
from quantshard.nn import PackedLinear
from quantshard.patching import fallback, patcher, requirements, scope
from quantshard.patching.patch import Hook, Proceed

# A string on each module: an engine may get any part of the model, or a copy, and a pickle must open without us.
_WHY = "_why_loaded_whole"
_NOTHING_TO_SAY = ""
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


def _first_of(group: dist.ProcessGroup | None) -> int:
    return 0 if group is None else dist.get_global_rank(group, 0)


def first_to_load() -> int:
    chosen = fsdp.chosen_group.get()
    return _first_of(chosen and chosen.load_group)


def _explain(why: str, engine: str, first_rank: int) -> None:
    if why in (_NO_ENGINE, _UNSEEN):
        why = fallback.obstacle(engine) or {_NO_ENGINE: _NO_ZERO3 if engine == "ZeRO-3" else _NO_FSDP}.get(why, why)
    fallback.report(why, first_rank)


def _note_arguments(proceed: Proceed, self: Any) -> None:
    """Under torchrun, nothing else tells of a Trainer's FSDP until the model is loaded."""
    proceed()
    if self.fsdp and "no_shard" not in f"{self.fsdp}{self.fsdp_config}".lower():
        _fsdp_arguments[id(self)] = self


def _expected_engine() -> str | None:
    if zero3.is_in_use():
        return "ZeRO-3"
    is_coming = _fsdp_arguments or fsdp.is_launched() or fsdp2.FSDP2.is_configured()
    return fsdp.version_in_use() if is_coming and "NO_SHARD" not in fsdp.strategy() else None


def _why_whole(config: Any) -> str:
    load = current_load.get()
    if scope.is_disabled() or (load and (load.engine or load.self_distributed)):
        return _NOTHING_TO_SAY
    if (weights := format_for(vars(config))) is None:
        method = getattr(config.quant_method, "value", config.quant_method)
        return f"{method} weights are not sharded while loading. Only {format_names()} weights are."
    if load and load.unsupported_reason:
        return load.unsupported_reason
    if not weights.has_own_layers and _PACKING_PATCH in patcher.left_out:
        return patcher.left_out[_PACKING_PATCH]
    is_configured = any(engine.is_configured() for engine in access.ENGINES) and not fsdp.chosen_group.get()
    if is_configured and not fallback.obstacle("ZeRO-3" if zero3.ZERO3.is_configured() else "FSDP"):
        return _NOTHING_TO_SAY  # These releases have the patch's change, and shard by themselves.
    return _NO_ENGINE


def _before_reading(proceed: Proceed, self: Any, model: nn.Module) -> object:
    result, why = proceed(), _why_whole(self.quantization_config)
    if why and fallback.has_peers() and (engine := _expected_engine()):
        _explain(why, engine, first_to_load())
        why = _NOTHING_TO_SAY
    for module in model.modules():
        vars(module)[_WHY] = why
    return result


def _from_pretrained(proceed: Proceed) -> object:
    model = proceed()
    loaded = model[0] if isinstance(model, tuple) else model
    if fsdp.chosen_group.get() and not scope.is_disabled() and _WHY not in vars(loaded):
        fallback.report("load_shares shards only quantized models. Pass a quantization_config.", first_to_load())
    return model


def _engine_takes(roots: list[nn.Module], engine: str, first_rank: int = 0) -> None:
    for root in filter(has_packed, roots):
        register_sharded_model(root)
    modules = [module for root in roots for module in root.modules()]
    for module in modules if fallback.has_peers() else ():
        why = vars(module).get(_WHY, _NOTHING_TO_SAY if isinstance(module, PackedLinear) else None)
        if why is None and is_packed(module) and not any(map(access.is_sharded, module._parameters.values())):
            why = _UNSEEN
        if why:
            return _explain(why, engine, first_rank)


def _fsdp_takes(roots: list[nn.Module], parameters: Iterable[nn.Parameter], engine: str, first_rank: int) -> None:
    """A load does not always know which FSDP will come, and only a patched one can take shares."""
    _engine_takes(roots, engine, first_rank)
    if (obstacle := fallback.obstacle(engine)) and (shares := list(filter(is_shard, parameters))):
        fallback.report(obstacle, first_rank)
        materialize(with_scales(shares), None)


def _start_zero3(proceed: Proceed, self: Any, model: nn.Module) -> object:
    if self.zero_optimization_partition_weights():
        _engine_takes([model], "ZeRO-3")
    return proceed()


def _start_fsdp1(proceed: Proceed, module: nn.Module, process_group: object, sharding_strategy: Any) -> object:
    shards = getattr(sharding_strategy, "name", None) != "NO_SHARD"
    first_rank = _first_of(process_group if isinstance(process_group, dist.ProcessGroup) else None)
    _fsdp_takes([module] if shards else [], module.parameters(), "FSDP1", first_rank)
    return proceed()


def _start_fsdp2(
    proceed: Proceed, params: Any, mesh_info: Any, mp_policy: Any, modules: Any = (), module: Any = None
) -> object:
    is_cast = any(is_packed(each) and mp_policy.param_dtype not in (None, each.dtype) for each in params)
    if is_cast and not requirements.satisfied(requirements.FSDP2_TORCH, requirements.installed_versions()):
        raise errors.UnsupportedSetupError(
            f"FSDP2's mixed precision would cast this model's packed bytes. Upgrade to {requirements.FSDP2_TORCH}, "
            f"or load with bnb_4bit_quant_storage={mp_policy.param_dtype}."
        )
    shards, first_rank = getattr(mesh_info, "shard_mesh_size", 1) > 1, int(mesh_info.mesh.mesh.min())
    _fsdp_takes((modules or [module]) if shards else [], params, "FSDP2", first_rank)
    return proceed()


HOOKS = (
    Hook("transformers.training_args:TrainingArguments.__post_init__", _note_arguments),
    Hook(PREPROCESS, _before_reading),
    Hook(FROM_PRETRAINED, _from_pretrained),
    Hook(zero3.CONFIGURE_MODEL, _start_zero3, "deepspeed"),
    Hook(fsdp1.WRAPPER, _start_fsdp1),
    Hook(fsdp2.UNIT, _start_fsdp2, "torch>=2.6"),
    Hook("torch.distributed._composable.fsdp._fsdp_param_group:FSDPParamGroup.__init__", _start_fsdp2, "torch<2.6"),
)
"""They go in first, so that a patch's wrapper of the same function has had its say."""
