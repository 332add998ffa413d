"""`quantshard merge`."""

import signal
from argparse import Namespace

from quantshard.commands import fail
from quantshard.errors import CommandError


def main(options: Namespace) -> None:
    # A scheduler's SIGTERM then unwinds as Ctrl-C does, which removes the unfinished files.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from quantshard.merging.merge import merge

        shard_bytes = int(options.shard_size * 2**30)
        print(merge(options.base, options.adapter, options.out, options.dtype, shard_bytes, options.trust_remote_code))
    except ModuleNotFoundError as error:
        fail(f"this merge needs {error.name}, which is not installed")
    except (CommandError, OSError) as error:
        fail(str(error))
    except KeyboardInterrupt:
        fail("the merge was interrupted")
    finally:
        signal.signal(signal.SIGTERM, before)
