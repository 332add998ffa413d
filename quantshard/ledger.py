"""Puts hooks in place, remembers the originals, and takes the hooks out again."""

import fnmatch
import functools
import importlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from quantshard.patch import Hook, Original


class TargetMovedError(LookupError):
    """A name that a patch relies on is gone, or has another shape."""


_installed: dict[Hook, ExitStack] = {}
applied_ids: set[str] = set()


def is_applied(patch_id: str) -> bool:
    return patch_id in applied_ids


def locate(target: str) -> list[tuple[object, str]]:
    """Every (module or class, attribute name) that `target` names."""
    module_name, _, path = target.partition(":")
    pattern, _, name = path.rpartition(".")
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise TargetMovedError(f"{module_name} cannot be imported: {error}") from error
    if "*" in pattern:
        owners = [value for key, value in vars(module).items() if fnmatch.fnmatchcase(key, pattern)]
    else:
        owners = [getattr(module, pattern, None) if pattern else module]
    names = fnmatch.filter(vars(module), name) if "*" in name else [name]
    found = [(owner, name) for owner in owners for name in names if owner is not None and hasattr(owner, name)]
    if not found:
        raise TargetMovedError(f"{target} does not exist")
    return found


def exists(target: str) -> bool:
    try:
        return bool(locate(target))
    except TargetMovedError:
        return False


def check(hook: Hook) -> None:
    for owner, name in locate(hook.target):
        function = _function_of(inspect.getattr_static(owner, name))
        if not inspect.isfunction(function):
            raise TargetMovedError(f"{hook.target} is not a function")
        present = inspect.signature(function).parameters
        if missing := [parameter for parameter in hook.parameters if parameter not in present]:
            raise TargetMovedError(f"{hook.target} has no parameter {missing[0]!r}")


def install(hooks: Iterable[Hook]) -> list[Hook]:
    """Wrap the targets of checked hooks, and return those that were not in yet: several patches may share one."""
    new = [hook for hook in dict.fromkeys(hooks) if hook not in _installed]
    for hook in new:
        undo = _installed[hook] = ExitStack()
        for owner, name in locate(hook.target):
            undo.enter_context(_wrapped(owner, name, hook.wrapper))
    return new


def uninstall(hooks: Sequence[Hook]) -> None:
    for hook in reversed(hooks):
        _installed.pop(hook, ExitStack()).close()


def uninstall_all() -> None:
    uninstall(list(_installed))
    applied_ids.clear()


@contextmanager
def wrapping(instance: object, name: str, wrapper: Original) -> Iterator[None]:
    """Wrap one object's method for a block: the way to reach a method that every subclass overrides."""
    own = vars(instance).get(name)
    vars(instance)[name] = functools.partial(wrapper, getattr(instance, name))
    try:
        yield
    finally:
        if own is None:
            del vars(instance)[name]
        else:
            vars(instance)[name] = own


def _function_of(attribute: Any) -> Original:
    return attribute.__func__ if isinstance(attribute, classmethod | staticmethod) else attribute


@contextmanager
def _wrapped(owner: object, name: str, wrapper: Original) -> Iterator[None]:
    original, inherited, active = inspect.getattr_static(owner, name), name not in vars(owner), True
    function = _function_of(original)

    @functools.wraps(function)
    def patched(*args: object, **kwargs: object) -> object:
        return wrapper(function, *args, **kwargs) if active else function(*args, **kwargs)

    replacement = patched if function is original else type(original)(patched)
    setattr(owner, name, replacement)
    yield
    active = False  # Someone may have wrapped our wrapper, or imported it by name. It then passes calls through.
    if vars(owner).get(name) is replacement:
        delattr(owner, name) if inherited else setattr(owner, name, original)
