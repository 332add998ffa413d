"""Gives plain tensors to the library functions that reach for a sharded tensor's memory without an operator."""

from torch import Tensor
from torch.utils._pytree import tree_map_only

from quantshard.distributed import ShardedParameter, full_tensor, local_shard, writable_tensor
from quantshard.patching.patch import Hook, Proceed, for_saving


def _serialize(proceed: Proceed, tensors: dict[str, Tensor]) -> object:
    return proceed(tensors=tree_map_only(ShardedParameter, lambda tensor: full_tensor(tensor).cpu(), tensors))


def _is_complete(proceed: Proceed, tensor: Tensor) -> object:
    return local_shard(tensor) is not None or proceed()


def _construct(proceed: Proceed, data: Tensor) -> object:
    return proceed(data=writable_tensor(data)) if isinstance(data, ShardedParameter) else proceed()


HOOKS = for_saving(
    Hook("safetensors.torch:_flatten*", _serialize),
    Hook("safetensors.torch:_is_complete", _is_complete),
    Hook("huggingface_hub.serialization._torch:_is_complete", _is_complete, "transformers>=4.49"),
    Hook("bitsandbytes.nn.modules:Params4bit.__new__", _construct, "bitsandbytes"),
    Hook("bitsandbytes.nn.modules:Int8Params.__new__", _construct, "bitsandbytes"),
)
