"""Backport: the constructors of quantized parameters ignore unknown keyword arguments.

peft and transformers rebuild a weight as `Params4bit(data, **old.__dict__)`, which includes ZeRO-3's attributes.
"""

import inspect

from quantshard.patching import Hook, Patch, Proceed, patcher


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
