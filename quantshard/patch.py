"""The record that describes one patch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Original = Callable[..., Any]

LIBRARIES = ("bitsandbytes", "deepspeed", "accelerate", "transformers", "peft")
"""Where two patches wrap one function, the wrapper of the later library is the outer."""


@dataclass(frozen=True)
class Hook:
    """One function to wrap. `wrapper` is called as `wrapper(original, *args, **kwargs)`."""

    target: str
    """`module:function` or `module:Class.method`; the function's or class's name may hold a `*`."""
    wrapper: Original
    parameters: tuple[str, ...] = ()
    """Parameter names that the target must have for the wrapper's assumptions to hold."""
    when: str = ""
    """A requirement such as `transformers>=5`, for a target that only some releases have."""


@dataclass(frozen=True)
class Patch:
    module: str
    """`<library>_ext.<id>`, for the project that the change belongs to."""
    symptom: str
    hooks: tuple[Hook, ...]
    links: tuple[str, ...] = ()
    """Upstream reports, as `owner/repo#number`."""
    needs: tuple[str, ...] = ()
    """Requirements beyond the oldest supported release of `library`."""
    uses: tuple[str, ...] = ()
    """Private upstream names that the wrappers call, as `module:name`."""
    fixed_in: str = ""
    """A requirement that matches the releases without the fault."""
    landed: str = ""
    """A name that exists once this patch's diff is part of the library, as `module:name`."""
    requires: tuple[str, ...] = ()
    """Patches without which this one would be wrong."""
    extends: tuple[str, ...] = ()
    """Patches of which at least one must be on for this one to have any effect."""
    option: str = ""
    """The `apply_patches` argument that turns on an opt-in patch."""

    @property
    def id(self) -> str:
        return self.module.partition("_ext.")[2]

    @property
    def library(self) -> str:
        return self.module.partition("_ext.")[0]
