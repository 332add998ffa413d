"""The records that describe a patch and its hooks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

Proceed = Callable[..., Any]
"""Calls the wrapped function."""


@dataclass(frozen=True)
class Hook:
    """A wrapper around one upstream function. Several patches may list the same hook, which is installed once.

    The wrapper's first parameter is `proceed`, and its others receive the target's arguments of the same names.
    `proceed()` makes the original call, and `proceed(name=value)` makes it with an argument replaced.
    The target must have each parameter that the wrapper names without a default.
    """

    target: str
    """`module:function` or `module:Class.method`. The name of the function or class may contain a `*`."""
    wrapper: Callable[..., object]
    when: str = ""
    """A requirement such as `transformers>=5`, for a target that only some releases have."""
    beside: str = field(default="", compare=False)
    """A patch id. The hook is installed only if that patch is `applied` or `upstream`."""
    saves: bool = False
    """Whether saving a sharded model needs it. `remove_patches()` leaves it installed while such a model exists."""
    required: bool = True
    """Whether its patch is turned off if the target has moved. Otherwise only this hook is, with a warning."""
    innermost: bool = False
    """Whether other patches' hooks on this target must be around it, whichever library they belong to."""


def before(target: str, action: Callable[..., None], when: str = "", **options: Any) -> Hook:
    """A hook that calls `action`, with the arguments that it names, and then the target."""

    @functools.wraps(action)
    def wrapper(proceed: Proceed, **arguments: object) -> object:
        action(**arguments)
        return proceed()

    return Hook(target, wrapper, when, **options)


def after(target: str, action: Callable[..., None], when: str = "", **options: Any) -> Hook:
    """A hook that calls the target, and then `action` with the arguments that it names."""

    @functools.wraps(action)
    def wrapper(proceed: Proceed, **arguments: object) -> object:
        result = proceed()
        action(**arguments)
        return result

    return Hook(target, wrapper, when, **options)


def for_saving(*hooks: Hook) -> tuple[Hook, ...]:
    """The same hooks, marked as needed for saving a sharded model."""
    return tuple(replace(hook, saves=True) for hook in hooks)


@dataclass(frozen=True)
class Patch:
    """One upstream change: what it fixes, the releases that need it, and the hooks that make it at run time."""

    module: str
    """`<library>_ext.<id>`, where the library is the one that the change belongs to."""
    symptom: str
    hooks: tuple[Hook, ...]
    links: tuple[str, ...] = ()
    """Upstream reports, as `owner/repo#number`."""
    needs: tuple[str, ...] = ()
    """Requirements beyond the oldest supported release of `library`."""
    optional: tuple[str, ...] = ()
    """Libraries that may be missing, but must be supported releases if they are installed."""
    uses: tuple[str, ...] = ()
    """Private upstream names that the wrappers rely on, as `module:name`. If one is gone, the patch is turned off."""
    fixed_in: str = ""
    """A requirement that matches the releases without the fault, or several joined by ` or `."""
    landed: tuple[str, ...] = ()
    """Names that its diffs add, at least one for each diff. When they all exist, the patch is `upstream`."""
    proposed_to: str = ""
    """The project that gets a proposal, for a feature or a change that is too large to send as a diff."""
    requires: tuple[str, ...] = ()
    """Patches that must all be in effect for this one to be correct."""
    extends: tuple[str, ...] = ()
    """Patches of which at least one must be in effect for this one to be useful."""
    option: str = ""
    """The `apply_patches` argument that turns on an opt-in patch."""

    @property
    def id(self) -> str:
        return self.module.partition("_ext.")[2]

    @property
    def library(self) -> str:
        return self.module.partition("_ext.")[0]

    @property
    def shared_hooks(self) -> tuple[Hook, ...]:
        """Its hooks, for a feature to list among its own.

        The feature then still has them when this patch is `upstream`, but not when it is skipped or incompatible.
        """
        return tuple(replace(hook, beside=self.id) for hook in self.hooks)
