"""All-gathers a sharded model if it is run before an engine has taken it."""

import torch
from torch import nn

from quantshard.distributed import ShardedParameter, gather_in_place, is_shard, materialize
from quantshard.engines.sharding import with_scales
from quantshard.formats import is_packed
from quantshard.nn import prepare_layers
from quantshard.patching import fallback


class _Guard:
    """A forward pre-hook on every module. The first call gathers that module's parameters, and removes the hooks."""

    @torch.compiler.disable  # The first call takes the hook off every layer, before dynamo traces those.
    def __call__(self, module: nn.Module, args: object) -> None:
        # Once, not per layer: without an engine, nothing keeps the ranks' forward passes in step.
        sharded = [parameter for parameter in module.parameters() if isinstance(parameter, ShardedParameter)]
        if any(map(is_packed, filter(is_shard, sharded))):
            fallback.warn_or_refuse(
                "a sharded model runs without its engine, so every rank holds it whole until one takes it. Hand it to "
                "the engine first (with TRL's precompute_ref_log_probs, pass a ref_model). If it should stay whole, "
                "as a reward model may, load it inside `with quantshard.disabled():`."
            )
        purpose = "run a sharded model without its engine"
        gather_in_place(with_scales(sharded), purpose)
        gathered = {parameter for parameter in sharded if getattr(parameter, "is_gathered_by_script", False)}
        in_use = {p for p in sharded if p.requires_grad and p._use_count() > 1}  # A graph or DDP has hooked these.
        materialize(with_scales(p for p in sharded if p not in gathered and p not in in_use), purpose)
        if sharded:
            prepare_layers(module)
        if gathered:
            return  # The script has gathered these, and will release them again.
        for layer in module.modules():
            for key in [key for key, hook in layer._forward_pre_hooks.items() if hook is self]:
                del layer._forward_pre_hooks[key]

    def __deepcopy__(self, memo: object) -> "_Guard":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled model is unsharded and must open without quantshard, so it gets a hook that does nothing."""
        return getattr, ({}, "get")


def install(model: nn.Module) -> None:
    guard = _Guard()
    for module in model.modules():
        module.register_forward_pre_hook(guard)
