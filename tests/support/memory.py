"""How many bytes of tensors this rank holds."""

import contextlib
import gc
import itertools
import re
import sys
import time
import types
from pathlib import Path

import torch


def live_bytes(at_once=False):
    """Tensor storage made since the case began. Mapped checkpoint files do not count."""
    if torch.cuda.is_available() and not at_once:
        torch.cuda.synchronize()
        time.sleep(0.25)  # NCCL holds a collective's tensors until its watchdog's next round.
    elif not at_once:
        time.sleep(0.05)  # gloo's thread drops them after the collective has returned, and needs the GIL for that.
    gc.collect()
    storages = {}
    with torch._C.DisableTorchFunctionSubclass():
        # One expression, so that no other thread's half-built tuple is kept referenced while Python code runs.
        for value in [*filter(torch._C.TensorBase.__instancecheck__, gc.get_objects())]:
            if not value.is_meta and not hasattr(value, "placements"):
                with contextlib.suppress(NotImplementedError):  # A reader thread is just making or freeing it.
                    storage = value.untyped_storage()
                    if storage.resizable():
                        storages[storage.data_ptr()] = storage.nbytes()
    return sum(storages.values())


@contextlib.contextmanager
def peak_bytes(every=20_000):
    """Samples `live_bytes` at every so many calls and returns; the list gets one entry per sample."""
    samples, events = [], itertools.count()

    def sample(frame, event, arg):
        if next(events) % every == 0:
            samples.append(live_bytes(at_once=True))

    sys.setprofile(sample)
    try:
        yield samples
    finally:
        sys.setprofile(None)
        samples.append(live_bytes())


def is_shard(parameter):
    """Whether this rank's storage holds only a part of the parameter."""
    return parameter.untyped_storage().nbytes() < parameter.nbytes


def model_bytes(model):
    """The size of an unsharded model."""
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}.values())


def _bytes_from_read_calls():
    return int(Path("/proc/self/io").read_text().split()[1])


@contextlib.contextmanager
def bytes_read(folder):
    """Counts what read calls return, plus the most of `folder`'s files that is ever mapped and touched."""
    count, maps = types.SimpleNamespace(total=None), []

    def sample(module, name, parameter):
        if parameter is not None and not parameter.is_meta:
            maps.append(Path("/proc/self/smaps").read_text())

    before = _bytes_from_read_calls()
    with torch.nn.modules.module.register_module_parameter_registration_hook(sample):
        yield count
    returned = _bytes_from_read_calls() - before - sum(map(len, maps))
    pattern = re.compile(rf" {re.escape(folder)}/.*\n(?:.*\n)*?Rss: +(\d+) kB")
    count.total = returned + 1024 * max(sum(map(int, pattern.findall(text))) for text in maps)
