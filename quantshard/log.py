"""The `quantshard` logger and once-only warnings."""

import functools
import inspect
import logging
import warnings

from quantshard.patching.libraries import LIBRARIES

logger = logging.getLogger("quantshard")

_NOT_THE_CALLER = {
    "quantshard",
    "torch",
    "contextlib",
    "importlib",
    *LIBRARIES,
    *(f"{name}_ext" for name in LIBRARIES),
}


def show_log() -> None:
    """Print our few lines to stderr, unless the program has set up logging of its own."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.addFilter(lambda record: not logging.getLogger().handlers)
        logger.addHandler(handler)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"quantshard: {message}", stacklevel=_callers_level())


def _callers_level() -> int:
    """How far up the stack the script, or its trainer, is."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_CALLER:
        frame, level = frame.f_back, level + 1
    return level


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**29 else f"{count / 2**20:.1f} MiB"
