"""Gives a library's object extra behaviour in place, where others already hold references to it."""

import functools
from typing import cast


@functools.cache
def combined(mixin: type, base: type) -> type:
    # The name stays, because peft and accelerate recognise quantized weights by it.
    return type(base.__name__, (mixin, base), {})


def mix_in(instance: object, mixin: type) -> None:
    if not isinstance(instance, mixin):
        instance.__class__ = combined(mixin, cast(type, type(instance)))
