"""Backport: a quantized parameter's constructor ignores the attributes that others have put on its predecessor.

peft and transformers rebuild a weight as `Params4bit(data, **old.__dict__)`.
"""

import inspect

from quantshard.patching import patcher
from quantshard.patching.patch import Hook, Patch, Proceed


def _construct(proceed: Proceed, cls: type, **options: object) -> object:
    own = next(base for base in cls.__mro__ if base.__module__ == "bitsandbytes.nn.modules")
    extra = options.keys() - inspect.signature(own.__new__).parameters.keys()
    return proceed(**dict.fromkeys(extra, patcher.OMITTED))


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3, a merge fails with \"unexpected keyword argument 'ds_param_type'\"",
    fixed_in="bitsandbytes>=0.50",
    hooks=tuple(Hook(f"bitsandbytes.nn.modules:{name}.__new__", _construct) for name in ("Params4bit", "Int8Params")),
)
