"""Puts hooks in place, remembers the originals, and takes the hooks out again."""

import fnmatch
import functools
import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from quantshard.patching.patch import Hook, Proceed


class TargetMovedError(LookupError):
    """A name that a patch relies on is gone, or has another shape."""


OMITTED = object()
"""`proceed(name=OMITTED)` drops a keyword argument."""

_installed: dict[Hook, ExitStack] = {}
applied_ids: set[str] = set()
left_out: dict[str, str] = {}
"""For each patch whose change the libraries lack, a message that says why."""


def is_applied(patch_id: str) -> bool:
    return patch_id in applied_ids


def is_installed(hook: Hook) -> bool:
    return hook in _installed


def saving_hooks() -> list[Hook]:
    return [hook for hook in _installed if hook.saves]


def locate(target: str) -> list[tuple[object, str]]:
    """Every (module or class, attribute name) that `target` names."""
    module_name, _, path = target.partition(":")
    pattern, _, name = path.rpartition(".")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise TargetMovedError(f"{module_name} cannot be imported: {error}") from error
    classes = fnmatch.filter(vars(module), pattern) if "*" in pattern else [pattern]
    owners = [getattr(module, each, None) for each in classes] if pattern else [module]
    names = fnmatch.filter(vars(module), name) if "*" in name else [name]
    found = [(owner, name) for owner in owners for name in names if owner is not None and hasattr(owner, name)]
    if not found:
        raise TargetMovedError(f"{target} does not exist")
    return found


def check(hook: Hook) -> None:
    for owner, name in locate(hook.target):
        function = _function_of(inspect.getattr_static(owner, name))
        if not (inspect.isfunction(function) or hasattr(function, "cache_info")):  # Or under functools.cache.
            raise TargetMovedError(f"{hook.target} is not a function")
        present = inspect.signature(function).parameters
        for wanted in _wanted_by(hook.wrapper):
            if wanted.kind is not wanted.VAR_KEYWORD and wanted.default is wanted.empty and wanted.name not in present:
                raise TargetMovedError(f"{hook.target} has no parameter {wanted.name!r}")


def install(hooks: Iterable[Hook]) -> list[Hook]:
    """Wrap the targets of checked hooks, and return those that were not in yet: several patches may share one."""
    new = [hook for hook in dict.fromkeys(hooks) if hook not in _installed]
    for hook in new:
        places, undo = locate(hook.target), _installed.setdefault(hook, ExitStack())
        for owner, name in places:
            undo.enter_context(_wrapped(owner, name, hook.wrapper))
    return new


def uninstall(hooks: Sequence[Hook] | None = None) -> None:
    for hook in reversed(list(_installed) if hooks is None else hooks):
        _installed.pop(hook, ExitStack()).close()


@contextmanager
def wrapping(instance: object, name: str, wrapper: Proceed) -> Iterator[None]:
    """For a block, call `wrapper(method, *args, **kwargs)` in place of one object's method."""
    own = vars(instance).get(name)
    vars(instance)[name] = functools.partial(wrapper, getattr(instance, name))
    try:
        yield
    finally:
        if own is None:
            del vars(instance)[name]
        else:
            vars(instance)[name] = own


def _wanted_by(wrapper: Proceed) -> list[inspect.Parameter]:
    return list(inspect.signature(wrapper).parameters.values())[1:]


def mix_in(instance: object, mixin: type) -> None:
    """Give one object more behaviour for good, in place, since others already refer to it."""
    if not isinstance(instance, mixin):
        instance.__class__ = combined(mixin, cast(type, type(instance)))


@functools.cache
def combined(mixin: type, base: type) -> type:
    # The name stays, because peft and accelerate recognise quantized weights by it.
    return type(base.__name__, (mixin, base), {})


def _function_of(attribute: Any) -> Proceed:
    return attribute.__func__ if isinstance(attribute, classmethod | staticmethod) else attribute


@contextmanager
def _wrapped(owner: object, name: str, wrapper: Proceed) -> Iterator[None]:
    original, inherited, active = inspect.getattr_static(owner, name), name not in vars(owner), True
    function = _function_of(original)
    formals = inspect.signature(function).parameters
    positional = [key for key, formal in formals.items() if formal.kind <= formal.POSITIONAL_OR_KEYWORD]
    named = [formals.get(each.name, each) for each in _wanted_by(wrapper) if each.kind is not each.VAR_KEYWORD]
    defaults = {each.name: None if each.default is each.empty else each.default for each in named}
    takes_all = len(named) < len(_wanted_by(wrapper))
    places = [(key, positional.index(key) if key in positional else sys.maxsize, defaults[key]) for key in defaults]

    @functools.wraps(function)
    def patched(*args: object, **kwargs: object) -> object:
        def proceed(**changes: object) -> object:
            if not changes:  # Some hooks run thousands of times a step.
                return function(*args, **kwargs)
            leading = [changes.pop(key, value) for key, value in zip(positional, args, strict=False)]
            keywords = {key: value for key, value in {**kwargs, **changes}.items() if value is not OMITTED}
            return function(*leading, *args[len(leading) :], **keywords)

        if takes_all:
            wanted = {**defaults, **dict(zip(positional, args, strict=False)), **kwargs}
        else:
            count, wanted = len(args), {}
            for key, place, default in places:
                wanted[key] = args[place] if place < count else kwargs.get(key, default)
        return wrapper(proceed, **wanted) if active else proceed()

    replacement = patched if function is original else type(original)(patched)
    setattr(owner, name, replacement)
    yield
    active = False  # Someone may have wrapped our wrapper, or imported it by name. It then passes calls through.
    if vars(owner).get(name) is replacement:
        delattr(owner, name) if inherited else setattr(owner, name, original)
