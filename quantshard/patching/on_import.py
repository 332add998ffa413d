"""Under `quantshard run`, puts each hook in when the program imports its library, and imports none itself.

Importing DeepSpeed or bitsandbytes starts CUDA, after which `CUDA_VISIBLE_DEVICES` has no effect. Launchers import
some of the libraries too, and should not pay for the others.
"""

import sys
import threading

from quantshard.patching import import_hook
from quantshard.patching.activation import Activation
from quantshard.patching.libraries import LIBRARIES
from quantshard.patching.selection import Selection

_MODELS = "transformers.modeling_utils"
_APART = ("transformers.trainer", "transformers.training_args", "transformers.models.auto.modeling_auto")
"""The models do without these. Any other target in transformers or torch is due with them, so a moved one shows."""

_lock = threading.Lock()
_activation: Activation | None = None
_just_run: set[str] = set()
"""Modules whose code has run, though the import system may still call them unfinished."""


def is_waiting() -> bool:
    return import_hook.selection is not None


def after_import(module: str) -> None:
    _just_run.add(module)
    while _lock.acquire(blocking=False):  # Whoever holds it goes round again for this module.
        try:
            seen = len(_just_run)
            if is_waiting():
                _current().advance(_may_import)
        finally:
            _lock.release()
        if len(_just_run) == seen:
            return


def finish() -> None:
    """Import the libraries that are still awaited, and put the remaining hooks in."""
    if is_waiting():
        activation = _current()
        cancel()
        activation.advance()


def cancel() -> None:
    global _activation
    import_hook.stop()
    _activation = None


def _current() -> Activation:
    global _activation
    _activation = _activation or Activation(Selection.decode(import_hook.selection or ""))
    return _activation


def _may_import(module: str) -> bool:
    """transformers imports its parts one by one, like torch. The other libraries come as a whole."""
    library = module.partition(".")[0]
    if library in LIBRARIES and library != "transformers":
        return _is_imported(library)
    if module in sys.modules or module in _APART:
        return _is_imported(module)
    return _is_imported(module) or _is_imported(_MODELS)


def _is_imported(module: str) -> bool:
    import_hook.awaited.add(module)
    spec = getattr(sys.modules.get(module), "__spec__", None)
    return module in sys.modules and (module in _just_run or not getattr(spec, "_initializing", False))
