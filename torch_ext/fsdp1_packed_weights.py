"""FSDP1 shards 4-bit weights of any storage dtype, beside float parameters of any dtype."""

from collections import Counter
from typing import Any

from torch import nn

from quantshard import errors
from quantshard.distributed import is_shard
from quantshard.engines import units
from quantshard.engines.fsdp import common as fsdp, fsdp1, fsdp1_state_dict
from quantshard.engines.sharding import barrier_before_engine
from quantshard.formats import ALIGNMENT, has_packed
from quantshard.nn import quantized_weights
from quantshard.patching import Hook, Patch, Proceed, before

_HANDLE = "torch.distributed.fsdp._flat_param:FlatParamHandle"


def _wrap(proceed: Proceed, self: Any, module: nn.Module, auto_wrap_policy: object, **options: object) -> None:
    """Prepares a model for FSDP1's constructor, and afterwards sets up its state dict and syncs HSDP's replicas."""
    if policy := auto_wrap_policy:  # Only the outermost call has a policy, and sees the full model.
        barrier_before_engine(module)
        for parameter, uses in fsdp.uses(module).items():
            if uses == 1 and is_shard(parameter):  # A tied parameter may be needed by a later unit.
                parameter._free_once_flattened = True
    casts = getattr(options.get("mixed_precision"), "param_dtype", None)
    is_quantized = bool(policy) and has_packed(module)
    if callable(policy) and casts and is_quantized:
        policy = _with_units_for_adapters(policy, module)
    proceed(auto_wrap_policy=policy)
    if vars(self).get("_packed_slots"):
        fsdp1_state_dict.install(self)
    is_sharded = is_quantized and self.sharding_strategy.name != "NO_SHARD"
    if is_sharded and any(map(self.fsdp_modules, units.routed_experts(self.module))):
        raise errors.UnsupportedSetupError(
            "The wrap policy makes FSDP1 units inside experts, so the job would hang once ranks take different "
            "experts. Use FSDP2 or ZeRO-3, or leave the experts out of the adapter."
        )
    if is_quantized and "HYBRID" in self.sharding_strategy.name:
        flat = [unit._flat_param for unit in self.fsdp_modules(self) if unit._has_params]
        fsdp.sync_replicas([each for each in flat if each.requires_grad], self._inter_node_pg, self.compute_device)


def _with_units_for_adapters(policy: Proceed, model: nn.Module) -> Proceed:
    """Extends a wrap policy so that each trainable linear layer is a unit, unless one of its parameters is tied."""
    owners = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    leaves = {
        layer for layer in layers if all(each.requires_grad and owners[each] == 1 for each in layer.parameters())
    }
    return lambda module, recurse, nonwrapped_numel: (
        recurse or module in leaves or policy(module=module, recurse=recurse, nonwrapped_numel=nonwrapped_numel)
    )


def _make_unit(proceed: Proceed, state: object, fully_sharded_module: nn.Module, sync_module_states: bool) -> object:
    """Hands one unit's shards and packed weights to FSDP1 just before it flattens them."""
    return proceed(sync_module_states=fsdp1.adopt(state, fully_sharded_module, sync_module_states))


def _align(proceed: Proceed, self: Any, params: list[nn.Parameter], aligned_numel: int) -> None:
    """Pads a unit's parameters so that packed weights are aligned. FSDP itself pads only with `use_orig_params`."""
    if fsdp1.is_misaligned(params):
        aligned_numel = self._aligned_numel = ALIGNMENT // params[0].element_size()
        self._init_get_unflat_views_fn(True)
    proceed(aligned_numel=aligned_numel)


def _flatten(proceed: Proceed, tensors: list[nn.Parameter]) -> object:
    """Frees each parameter once it is in the flat parameter, so that a unit is not in memory twice."""
    flat = proceed()
    for tensor in tensors:
        if vars(tensor).pop("_free_once_flattened", False):
            tensor.data = tensor.data.new_empty(()).expand(tensor.shape)
    return flat


def _refuse_upcast(self: Any) -> None:
    """Raises if mixed precision would cast a unit that holds packed weights."""
    slots = self.flat_param._param_infos
    packed = (each.name == name for name, module, _ in slots for each in quantized_weights(module, recurse=False))
    if fsdp1.is_cast(self) and any(packed):
        raise errors.UnsupportedSetupError(fsdp1.MIXED_UNIT)


PATCH = Patch(
    module=__name__,
    symptom="FSDP1 cannot flatten 4-bit weights in uint8, or beside float32 norms",
    links=(
        "huggingface/alignment-handbook#169",
        "bitsandbytes-foundation/bitsandbytes#1709",
        "huggingface/trl#1723",
    ),
    optional=("bitsandbytes",),
    uses=(fsdp1.SYNC, f"{_HANDLE}._init_get_unflat_views_fn"),
    landed=(
        "accelerate.utils.fsdp_utils:fsdp1_prepare_4bit_weights",
        "torch.distributed.fsdp:FullyShardedDataParallel.register_packed_parameter",
    ),
    hooks=(
        Hook(fsdp1.UNIT, _make_unit),
        Hook(fsdp1.WRAPPER, _wrap),
        Hook(f"{_HANDLE}._init_flat_param_and_metadata", _align),
        Hook(f"{_HANDLE}.flatten_tensors_into_flat_param", _flatten),
        before(fsdp1.START_UNIT, _refuse_upcast),
    ),
)
