"""The record that describes one patch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

Proceed = Callable[..., Any]
"""Goes on to the wrapped function."""

BEYOND_THEIR_DIFFS = (
    "zero3_partition_on_load",
    "fsdp_shard_on_load",
    "read_own_share",
    "refuse_undecoded_weights",
    "save_gathered_model",
    "fsdp1_packed_weights",
    "fsdp2_packed_weights",
    "fsdp2_sync_new_weights",
    "gather_for_adapter_init",
    "save_gathered_adapter",
    "merge_sharded_adapter",
    "keep_packed_bytes",
    "checkpoint_scales",
    "nvme_packed_weights",
    "zero3_gather_by_layer",
)
"""These also serve the other formats, packed experts or the runtime loader's shares, which their diffs do not."""


@dataclass(frozen=True)
class Hook:
    """One function to wrap.

    `wrapper` takes `proceed`, then whichever arguments of the call it names; with `**options`, the others too.
    `proceed()` makes the original call, and `proceed(name=value)` makes it with an argument replaced.
    The target must have each parameter that the wrapper names without a default.
    """

    target: str
    """`module:function` or `module:Class.method`; the function's or class's name may hold a `*`."""
    wrapper: Callable[..., object]
    when: str = ""
    """A requirement such as `transformers>=5`, for a target that only some releases have."""
    beside: str = ""
    """A patch without which this hook stays out, while the rest of its own patch goes in."""
    saves: bool = False
    """Whether a sharded model needs it to be saved. `remove_patches()` leaves it in while there is such a model."""


def for_saving(*hooks: Hook) -> tuple[Hook, ...]:
    return tuple(replace(hook, saves=True) for hook in hooks)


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
    optional: tuple[str, ...] = ()
    """Libraries that it does without, but that must be supported releases if they are installed."""
    uses: tuple[str, ...] = ()
    """Private upstream names that the wrappers call, as `module:name`."""
    fixed_in: str = ""
    """A requirement that matches the releases without the fault."""
    landed: tuple[str, ...] = ()
    """Names that all exist once its diffs have taken effect, at least one for each diff, as `module:name`."""
    proposed_to: str = ""
    """The project that gets a proposal, for a change that is too large to send as a diff."""
    keeps: tuple[str, ...] = ()
    """Patches that do more for this one than their diffs do, and so stay on with it even once those have landed."""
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
