"""Puts hooks in place, remembers the originals, and takes the hooks out again."""

import fnmatch
import functools
import importlib
import inspect
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from quantshard.patch import Hook, Original


class TargetMovedError(LookupError):
    """A name that a patch relies on is gone, or has another shape."""


@dataclass(eq=False)
class _Entry:
    hook: Hook
    owner: object
    name: str
    original: Any
    inherited: bool
    replacement: object = None
    active: bool = True


_entries: list[_Entry] = []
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


def install(hooks: Iterable[Hook]) -> None:
    """Wrap the targets of checked hooks. A hook that several patches share goes in once."""
    for hook in hooks:
        if any(entry.hook == hook for entry in _entries):
            continue
        for owner, name in locate(hook.target):
            entry = _Entry(hook, owner, name, inspect.getattr_static(owner, name), name not in vars(owner))
            entry.replacement = _wrap(entry)
            setattr(owner, name, entry.replacement)
            _entries.append(entry)


def uninstall_all() -> None:
    _uninstall(list(_entries))
    applied_ids.clear()


@contextmanager
def installed(hooks: Collection[Hook]) -> Iterator[None]:
    """Put hooks in for a block. Those that are in already stay."""
    new = [hook for hook in hooks if all(entry.hook != hook for entry in _entries)]
    install(new)
    try:
        yield
    finally:
        _uninstall([entry for entry in _entries if entry.hook in new])


def _uninstall(entries: list[_Entry]) -> None:
    for entry in reversed(entries):
        _entries.remove(entry)
        # Someone may have wrapped our wrapper, or imported it by name. It then stays, and passes calls through.
        entry.active = False
        if vars(entry.owner).get(entry.name) is not entry.replacement:
            continue
        if entry.inherited:
            delattr(entry.owner, entry.name)
        else:
            setattr(entry.owner, entry.name, entry.original)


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


def _wrap(entry: _Entry) -> object:
    function = _function_of(entry.original)

    @functools.wraps(function)
    def patched(*args: object, **kwargs: object) -> object:
        if entry.active:
            return entry.hook.wrapper(function, *args, **kwargs)
        return function(*args, **kwargs)

    return patched if function is entry.original else type(entry.original)(patched)
