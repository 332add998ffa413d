"""The `quantshard` logger and once-only warnings."""

import functools
import inspect
import logging
import os
import warnings

from quantshard.patching.libraries import LIBRARIES

logger = logging.getLogger("quantshard")

_NOT_THE_CALLER = {
    "quantshard",
    "contextlib",
    "importlib",
    *LIBRARIES,
    *(f"{name}_ext" for name in LIBRARIES),
}


def show_log() -> None:
    """Prints quantshard's log to stderr, unless the program has configured logging itself."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.addFilter(lambda record: not logging.getLogger().handlers)
        logger.addHandler(handler)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"quantshard: {message}", stacklevel=_callers_level())


def note(message: str) -> None:
    """Log a message on one rank of each host."""
    if os.environ.get("LOCAL_RANK", "0") in ("0", "-1"):
        logger.info("quantshard: %s", message)


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside quantshard and the patched libraries."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_CALLER:
        frame, level = frame.f_back, level + 1
    return level


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**29 else f"{count / 2**20:.1f} MiB"
