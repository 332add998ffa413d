"""`quantshard merge`: an adapter and its base become one checkpoint, a few rows at a time."""

import sys


def warn(message: str) -> None:
    print(f"quantshard: warning: {message}", file=sys.stderr)
