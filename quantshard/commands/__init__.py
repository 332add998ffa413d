"""What each command of `quantshard` does. The parser imports only the one that is called, so `run` starts at once."""

from typing import NoReturn


def fail(message: str) -> NoReturn:
    raise SystemExit(f"quantshard: {message}")
