"""Hooks for the library functions that a `ShardedParameter` cannot serve through torch's operators."""

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from quantshard.distributed import ShardedParameter, full_tensor, local_shard, writable_tensor
from quantshard.patching import Hook, Proceed, for_saving


def _serialize(proceed: Proceed, tensors: dict[str, Tensor]) -> object:
    """safetensors reads raw memory, so it gets all-gathered copies."""
    return proceed(tensors=tree_map_only(ShardedParameter, lambda tensor: full_tensor(tensor).cpu(), tensors))


def _is_complete(proceed: Proceed, tensor: Tensor) -> object:
    """Savers ask whether a tensor fills its storage. A shard's storage is smaller, which would make them raise."""
    return local_shard(tensor) is not None or proceed()


def _construct(proceed: Proceed, data: Tensor) -> object:
    """bitsandbytes' parameter classes take over the memory of `data`, so it is unsharded first."""
    return proceed(data=writable_tensor(data)) if isinstance(data, ShardedParameter) else proceed()


def _is_instance(proceed: Proceed, self: type, instance: object) -> object:
    """Before torch 2.6, a tensor subclass that is a parameter passes for every parameter class, even `Params4bit`."""
    if self is not nn.Parameter and issubclass(type(instance), ShardedParameter):
        return issubclass(type(instance), self)
    return proceed()


_FOR_SAVING = for_saving(
    Hook("safetensors.torch:_flatten*", _serialize),
    Hook("safetensors.torch:_is_complete", _is_complete, required=False),
    Hook("huggingface_hub.serialization._torch:_is_complete", _is_complete, "transformers>=4.49", required=False),
    Hook("bitsandbytes.nn.modules:Params4bit.__new__", _construct, "bitsandbytes"),
    Hook("bitsandbytes.nn.modules:Int8Params.__new__", _construct, "bitsandbytes"),
)


HOOKS = (*_FOR_SAVING, Hook("torch.nn.parameter:_ParameterMeta.__instancecheck__", _is_instance, "torch<2.6"))
