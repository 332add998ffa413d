"""Hands ordinary tensors to the library functions that reach for a tensor's memory past torch's operators."""

from torch import Tensor
from torch.utils._pytree import tree_map_only

from quantshard.core.parameter import Sharded, read, writable
from quantshard.patch import Hook, Original


def _serialize(original: Original, tensors: dict[str, Tensor], *args: object, **kwargs: object) -> object:
    if isinstance(tensors, dict) and any(isinstance(tensor, Sharded) for tensor in tensors.values()):
        tensors = tree_map_only(Sharded, lambda tensor: read(tensor).cpu(), tensors)
    return original(tensors, *args, **kwargs)


def _construct(original: Original, *args: object, **kwargs: object) -> object:
    args, kwargs = tree_map_only(Sharded, writable, (args, kwargs))
    return original(*args, **kwargs)


HOOKS = (
    Hook("safetensors.torch:_flatten*", _serialize, ("tensors",)),
    Hook("bitsandbytes.nn.modules:Params4bit.__new__", _construct, ("data",)),
    Hook("bitsandbytes.nn.modules:Int8Params.__new__", _construct, ("data",)),
)
