"""Under `quantshard run`, installs each hook when the program imports its library. It imports no library itself.

Importing DeepSpeed or bitsandbytes starts CUDA, after which `CUDA_VISIBLE_DEVICES` has no effect. Launchers also
import some of the libraries, and should not be slowed down by the others. `apply_patches()` waits only for trainers.
"""

import functools
import sys
import threading

from quantshard.patching import import_hook
from quantshard.patching.activation import Activation
from quantshard.patching.libraries import TRAINERS, WATCHED
from quantshard.patching.selection import Selection

_MODELS = "transformers.modeling_utils"
_TRAINER_AND_AUTO = ("transformers.trainer", "transformers.training_args", "transformers.models.auto.modeling_auto")
"""Hooked only once the program imports them. All other targets in transformers and torch are hooked together with
`_MODELS`, so that a module which has moved is noticed."""
_PEFT_BITSANDBYTES = "peft.tuners.lora.bnb"
"""peft imports this only when it needs it, and it imports bitsandbytes."""

_lock = threading.Lock()
_executed: set[str] = set()
"""Modules whose code has run, though the import system may still mark them as initializing."""
_latest: list[Activation] = []
"""The activation whose hooks on trainers may still be due. It includes the patches of all earlier ones."""


def is_waiting() -> bool:
    """Whether `quantshard run` is still waiting for libraries to be imported."""
    return import_hook.selection is not None


def after_import(module: str) -> None:
    """Installs the hooks whose targets exist now that `module` has been imported."""
    _executed.add(module)
    while _lock.acquire(blocking=False):  # If it is held, its holder repeats the loop for this module.
        try:
            seen = len(_executed)
            if is_waiting():
                _current().advance(_may_import)
            elif import_hook.follows_trainers:
                _latest[0].advance(is_due)
        finally:
            _lock.release()
        if len(_executed) == seen:
            return


def finish() -> None:
    """Imports the libraries that the program has not imported yet, and installs the remaining hooks."""
    if is_waiting():
        activation = _current()
        cancel()
        apply(activation)


def apply(activation: Activation) -> None:
    """Installs all hooks now, except those in a trainer's module, which follow when the program imports it."""
    with _lock:
        activation.advance(is_due)
    _latest[:], import_hook.follows_trainers = [activation], True
    import_hook.add_finder()


def is_due(module: str) -> bool:
    """False for a trainer's module that the program has not imported yet."""
    return module.partition(".")[0] not in TRAINERS or _is_imported(module)


def cancel() -> None:
    """Stops waiting for imports."""
    import_hook.stop()
    _current.cache_clear()


@functools.cache
def _current() -> Activation:
    return Activation(Selection.decode(import_hook.selection or ""))


def _may_import(module: str) -> bool:
    """Whether `module` can be hooked yet.

    transformers and torch import their parts one by one, while the other libraries import everything at once.
    """
    library = module.partition(".")[0]
    if library in TRAINERS:
        return _is_imported(module)
    if module == _PEFT_BITSANDBYTES:
        return _is_imported(module) if module in sys.modules else all(map(_is_imported, ("peft", "bitsandbytes")))
    if library in WATCHED and library != "transformers":
        return _is_imported(library)
    if module in sys.modules or module in _TRAINER_AND_AUTO:
        return _is_imported(module)
    # `import peft` imports `_MODELS` halfway, and other parts of transformers import names from peft in turn.
    is_settled = all(_is_imported(each) for each in WATCHED if each in sys.modules)
    return _is_imported(module) or (_is_imported(_MODELS) and is_settled)


def _is_imported(module: str) -> bool:
    """Whether `module` has finished importing. From now on, the import hook watches for it."""
    import_hook.awaited.add(module)
    spec = getattr(sys.modules.get(module), "__spec__", None)
    return module in sys.modules and (module in _executed or not getattr(spec, "_initializing", False))
