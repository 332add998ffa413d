"""The entry point of `quantshard merge`. It turns errors and signals into one line for the user."""

import functools
import gc
import signal
import threading
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from quantshard.cli import fail
from quantshard.cli.inputs.model_folder import ModelFolder
from quantshard.errors import CommandError, UnsupportedSetupError


def main(options: Namespace) -> None:
    # A scheduler's SIGTERM then unwinds as Ctrl-C does, which removes the unfinished files.
    old_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    stop_prefetch = threading.Event()
    try:
        threading.Thread(target=_prefetch, args=(options.base, stop_prefetch), daemon=True).start()
        _import_merge(starts_gpu=options.rounding == "stochastic")(options, before_writing=stop_prefetch.set)
    except ModuleNotFoundError as error:
        fail(f"this merge needs {error.name}, which is not installed")
    except (CommandError, UnsupportedSetupError, OSError) as error:
        fail(str(error))
    except KeyboardInterrupt:
        fail("the merge was interrupted")
    finally:
        stop_prefetch.set()
        signal.signal(signal.SIGTERM, old_handler)


@functools.cache
def _import_merge(starts_gpu: bool) -> Callable[..., None]:
    """Import the rest, which takes seconds. CUDA starts meanwhile, and the garbage collector waits."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        from quantshard.cli.merge import device, rounding

        if starts_gpu:
            threading.Thread(target=device.warm_up, args=(rounding.sample_work,)).start()
        import transformers.modeling_utils  # noqa: F401

        from quantshard.cli.merge.merge import merge
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)
    return merge


def _prefetch(base_name: str, stop: threading.Event) -> None:
    """Read the base's weight files into the page cache, while torch and transformers take seconds to import."""
    buffer, folder = bytearray(2**25), ModelFolder(base_name, Path(base_name))
    with suppress(OSError, CommandError):  # The merge reports these itself.
        for name in folder.find(["*.safetensors"]):
            with folder.file(name).open("rb", buffering=0) as file:
                while not stop.is_set() and file.readinto(buffer):
                    pass
