"""Makes a rank's writes fail, and looks at what is left."""

import contextlib
import functools
import io
import os
import re
import resource
import sys
from pathlib import Path

_watchers = []


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def fail_to(save, *args, at_bytes, **options):
    """Calls `save`, which must fail because a file would grow past `at_bytes`."""
    # A rank's log is a file too.
    with contextlib.redirect_stderr(io.StringIO()), files_limited_to(at_bytes):
        try:
            save(*args, **options)
        except Exception as error:
            # torch.save reports a failed write in its own words.
            if not re.search("File too large|file write failed|unexpected pos|iostream error", str(error)):
                raise
            return
    raise AssertionError("the save did not fail")


@functools.cache
def _watch_files():
    sys.addaudithook(lambda event, args: [watch(event, args) for watch in _watchers])


@contextlib.contextmanager
def failing_at(number, folder, how=OSError, only=None):
    """Raises `how` at write or rename `number` (from 0) in `folder`. With `how=None`, the process dies there."""
    count = 0

    def watch(event, args):
        nonlocal count
        is_change = event == "os.rename" or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and only in (None, event) and str(args[0]).startswith(str(folder)):
            count += 1
            if count == number + 1:
                raise how("the disk has failed") if how else os._exit(1)

    _watch_files()
    _watchers.append(watch)
    try:
        yield
    finally:
        _watchers.remove(watch)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
