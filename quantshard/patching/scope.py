"""The switch that exempts a load from the patches."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_disabled = ContextVar("quantshard_disabled", default=False)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def disabled() -> AbstractContextManager[None]:
    """Load models the stock way inside this block: whole, and without waiting for other ranks."""
    return setting(_disabled, True)


def is_disabled() -> bool:
    return _disabled.get()
