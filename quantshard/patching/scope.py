"""`quantshard.disabled()`, and a helper that sets a context variable for a block."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_disabled = ContextVar("quantshard_disabled", default=False)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Sets a context variable for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def disabled() -> AbstractContextManager[None]:
    """Inside this block, models load as they do without quantshard: unsharded, and without waiting for other ranks."""
    return setting(_disabled, True)


def is_disabled() -> bool:
    return _disabled.get()
