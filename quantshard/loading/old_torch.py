"""What a sharded parameter needs on older releases of torch."""

from torch import nn

from quantshard.distributed import ShardedParameter
from quantshard.patching.patch import Hook, Proceed


def _is_instance(proceed: Proceed, self: type, instance: object) -> object:
    """Before torch 2.6, a tensor subclass that is a parameter passes for every parameter class, even `Params4bit`."""
    if self is not nn.Parameter and issubclass(type(instance), ShardedParameter):
        return issubclass(type(instance), self)
    return proceed()


HOOKS = (Hook("torch.nn.parameter:_ParameterMeta.__instancecheck__", _is_instance, "torch<2.6"),)
