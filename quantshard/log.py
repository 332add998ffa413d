"""The `quantshard` logger and once-only warnings."""

import logging
import warnings

logger = logging.getLogger("quantshard")

_warned: set[str] = set()


def show_log() -> None:
    """Print our few lines to stderr, unless the program has set up logging of its own."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.addFilter(lambda record: not logging.getLogger().handlers)
        logger.addHandler(handler)


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"quantshard: {message}", stacklevel=2)


def forget_warnings() -> None:
    _warned.clear()


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**29 else f"{count / 2**20:.1f} MiB"
