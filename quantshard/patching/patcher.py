"""Installs hooks, remembers the original functions, and puts them back."""

import fnmatch
import functools
import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, cast

from quantshard.patching.patch import Hook, Proceed


class TargetMovedError(LookupError):
    """An upstream name that a patch relies on is gone, or its signature has changed."""


OMITTED = object()
"""`proceed(name=OMITTED)` drops a keyword argument."""

_installed: dict[Hook, ExitStack] = {}
applied_ids: set[str] = set()
"""The patches whose hooks are installed: the applied ones, and `upstream` ones whose hooks a feature lists."""
left_out: dict[str, str] = {}
"""For each patch that is neither applied nor upstream, a message that says why."""


def is_applied(patch_id: str) -> bool:
    """Whether a patch's hooks are installed, either for the patch itself or for a feature that lists them."""
    return patch_id in applied_ids


def saving_hooks() -> list[Hook]:
    """The installed hooks that saving a sharded model needs."""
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
    """Raises `TargetMovedError` unless the target is a function with the parameters that the wrapper names."""
    for owner, name in () if hook in _installed else locate(hook.target):
        function = _function_of(inspect.getattr_static(owner, name))
        if not (inspect.isfunction(function) or hasattr(function, "cache_info")):  # Or a `functools.cache` wrapper.
            raise TargetMovedError(f"{hook.target} is not a function")
        present = inspect.signature(function).parameters
        for wanted in _wanted_by(hook.wrapper):
            if wanted.kind is not wanted.VAR_KEYWORD and wanted.default is wanted.empty and wanted.name not in present:
                raise TargetMovedError(f"{hook.target} has no parameter {wanted.name!r}")


def install(hooks: Iterable[Hook]) -> list[Hook]:
    """Wraps the targets of checked hooks, the first innermost. Returns the hooks that were not installed yet."""
    new = [hook for hook in dict.fromkeys(hooks) if hook not in _installed]
    for hook in new:
        for owner, name in locate(hook.target):
            _installed.setdefault(hook, ExitStack()).enter_context(_wrapped(owner, name, hook.wrapper))
    return new


def uninstall(hooks: Sequence[Hook] | None = None) -> None:
    """Removes these hooks, or all of them."""
    for hook in reversed(list(_installed) if hooks is None else hooks):
        _installed.pop(hook, ExitStack()).close()


@contextmanager
def overriding(owner: object, **attributes: object) -> Iterator[None]:
    """Sets attributes of one object, class or module for the length of a block.

    It bypasses the owner's `__setattr__`, so on an `nn.Module` a plain tensor can hide a parameter.
    """
    plain: Any = type if isinstance(owner, type) else object
    originals = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    for name, value in attributes.items():
        plain.__setattr__(owner, name, value)
    try:
        yield
    finally:
        for name in attributes:
            plain.__setattr__(owner, name, originals[name]) if name in originals else plain.__delattr__(owner, name)


def wrapping(instance: object, name: str, wrapper: Proceed) -> AbstractContextManager[None]:
    """Inside the block, calls to one object's method go to `wrapper(method, *args, **kwargs)`."""
    return overriding(instance, **{name: functools.partial(wrapper, getattr(instance, name))})


@contextmanager
def wrapping_each(methods: Iterable[tuple[object, str, Proceed]]) -> Iterator[None]:
    """`wrapping` for each (instance, name, wrapper). A method that this release does not have is passed over."""
    with ExitStack() as stack:
        for instance, name, wrapper in methods:
            if hasattr(instance, name):
                stack.enter_context(wrapping(instance, name, wrapper))
        yield


@contextmanager
def postponing(instance: object, name: str) -> Iterator[None]:
    """Holds back the calls to one object's method, and makes them after the block unless it has raised."""
    calls: list[Proceed] = []
    with wrapping(
        instance, name, lambda call, *args, **kwargs: calls.append(functools.partial(call, *args, **kwargs))
    ):
        yield
    for call in calls:
        call()


def _wanted_by(wrapper: Proceed) -> list[inspect.Parameter]:
    """The parameters through which a wrapper receives the target's arguments."""
    return [each for each in inspect.signature(wrapper).parameters.values() if each.name != "proceed"]


def mix_in(instance: object, mixin: type) -> None:
    """Permanently adds a base class to one object. It changes in place, because other code already refers to it."""
    if not isinstance(instance, mixin):
        instance.__class__ = combined(mixin, cast(type, type(instance)))


@functools.cache
def combined(mixin: type, base: type) -> type:
    """The subclass of `base` that has the methods of `mixin`."""
    # The class keeps its name, because peft and accelerate recognise quantized weights by it.
    return type(base.__name__, (mixin, base), {})


def _function_of(attribute: Any) -> Proceed:
    return attribute.__func__ if isinstance(attribute, classmethod | staticmethod) else attribute


@contextmanager
def _wrapped(owner: object, name: str, wrapper: Proceed) -> Iterator[None]:
    """Inside the block, calls to `owner.name` go through `wrapper`, as `Hook` describes."""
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
