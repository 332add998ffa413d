"""Waits for a patched library to be imported.

Every Python process of `quantshard run` loads this as it starts, whatever its version. So it imports next to nothing,
and its annotations are strings.
"""

import sys

from quantshard.patching.libraries import LIBRARIES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

VARIABLE = "PYTHON_QUANTSHARD"
"""DeepSpeed's launcher sends variables that begin with PYTHON to the other hosts."""

selection: "str | None" = None
"""An encoded `Selection`, for as long as the watcher is at work."""
awaited = set(LIBRARIES)


class _Finder:
    """Lets the other finders do the work. Looking a module up, as libraries do to see if it exists, starts nothing."""

    _asking: "set[str]" = set()  # noqa: RUF012

    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "ModuleType | None" = None) -> "ModuleSpec | None":
        if name not in awaited or name in cls._asking:  # Another finder of this kind asks us in turn.
            return None
        cls._asking.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            cls._asking.remove(name)
        if spec and spec.origin and hasattr(spec.loader, "exec_module"):  # A folder named `peft` has no origin.
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _after_import(module.__name__)


def _after_import(module: str) -> None:
    if selection is None:
        return
    if sys.version_info >= (3, 10):  # noqa: UP036
        from quantshard.patching import on_import

        return on_import.after_import(module)
    message = f"quantshard: {sys.executable} is older than Python 3.10, so its libraries are not patched."
    if "strict" in selection.split(","):
        raise SystemExit(message)
    print(message, file=sys.stderr)
    stop()


def start(encoded_selection: str) -> None:
    global selection
    selection = encoded_selection
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    for library in LIBRARIES:
        if library in sys.modules:
            _after_import(library)


def stop() -> None:
    """The finder stays, idle: another thread may be going through the list."""
    global selection
    selection = None
