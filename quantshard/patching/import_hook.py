"""The import hook of `quantshard run`, which starts the patching when a patched library is imported.

Every Python process under `quantshard run` loads this module at start-up, whatever its Python version. So it imports
almost nothing, and its annotations are strings.
"""

import sys

from quantshard.patching.libraries import WATCHED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

VARIABLE = "PYTHON_QUANTSHARD"
"""Holds the selection for child processes. DeepSpeed's launcher exports `PYTHON*` variables to the other hosts."""

selection: "str | None" = None
"""The encoded `Selection` that is being applied, or None if the import hook is off."""
follows_trainers = False
"""Whether all patches are applied, but for hooks in trainers' modules that the program has not imported yet."""
awaited = set(WATCHED)
"""The modules whose import triggers the next round of patching."""


class _Finder:
    """Finds a module through the other finders, and wraps its loader. A lookup alone patches nothing."""

    _asking: "set[str]" = set()  # noqa: RUF012

    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "ModuleType | None" = None) -> "ModuleSpec | None":
        if name not in awaited or name in cls._asking:  # Another delegating finder may call this one back.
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
    """Runs a module with its real loader, and then patches it."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _after_import(module.__name__)


def _after_import(module: str) -> None:
    """Installs the hooks that the import of `module` has made possible."""
    if selection is None and not follows_trainers:
        return
    if sys.version_info >= (3, 10):  # noqa: UP036
        from quantshard.patching import on_import

        return on_import.after_import(module)
    message = f"quantshard: {sys.executable} is older than Python 3.10, so its libraries are not patched."
    if "strict" in (selection or "").split(","):
        raise SystemExit(message)
    print(message, file=sys.stderr)
    stop()


def add_finder() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def start(encoded_selection: str) -> None:
    """Turns the import hook on, and patches the libraries that are already imported."""
    global selection
    selection = encoded_selection
    add_finder()
    for library in WATCHED:
        if library in sys.modules:
            _after_import(library)


def stop() -> None:
    """Turns the import hook off. The finder stays in `sys.meta_path`, which another thread may be iterating."""
    global selection, follows_trainers
    selection, follows_trainers = None, False
