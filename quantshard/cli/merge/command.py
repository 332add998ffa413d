"""`quantshard merge`."""

import signal
from argparse import Namespace
from pathlib import Path

from quantshard.cli import fail
from quantshard.cli.merge.read_ahead import reading_ahead
from quantshard.errors import CommandError, UnsupportedSetupError


def main(options: Namespace) -> None:
    # A scheduler's SIGTERM then unwinds as Ctrl-C does, which removes the unfinished files.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with reading_ahead(options.base):
            from quantshard.cli.merge.merge import Options, prepare

            chosen = Options(
                options.revision, options.dtype, int(options.shard_size * 2**30), options.trust_remote_code
            )
            merge = prepare(options.base, options.adapter, Path(options.out), chosen)
        print(merge.write())
    except ModuleNotFoundError as error:
        fail(f"this merge needs {error.name}, which is not installed")
    except (CommandError, UnsupportedSetupError, OSError) as error:
        fail(str(error))
    except KeyboardInterrupt:
        fail("the merge was interrupted")
    finally:
        signal.signal(signal.SIGTERM, before)
