"""Which library releases are installed, and what that means for a patch."""

import functools
from collections.abc import Mapping
from importlib import metadata
from typing import Literal

from packaging.requirements import Requirement
from packaging.version import Version

from quantshard.patching.patch import Patch

State = Literal["applied", "upstream", "unavailable", "incompatible", "skipped"]
Versions = Mapping[str, str | None]

OLDEST = {
    "transformers": "4.41",
    "deepspeed": "0.14.4",
    "accelerate": "1.1",
    "bitsandbytes": "0.46.1",
    "peft": "0.11",
    "torch": "2.4",
    "trl": "0.24",
    "llamafactory": "0.9.5",
}
FSDP2_TORCH = "torch>=2.8"
"""Older releases of FSDP2 require one dtype for all parameters of a unit, even the frozen ones."""

_parse = functools.cache(Requirement)  # `quantshard run` checks the requirements again after each import.


def installed_versions() -> dict[str, str | None]:
    """The version of each patched library, or None if it is missing. No library is imported."""
    return {name: next((each.version for each in metadata.distributions(name=name)), None) for name in OLDEST}


def satisfied(requirement: str, versions: Versions) -> bool:
    """Whether `versions` meet a requirement such as `peft>=0.18`. A dev build counts as the coming release."""
    parsed = _parse(requirement)
    version = versions[parsed.name]
    return version is not None and parsed.specifier.contains(Version(version).base_version)


def is_installed(requirement: str) -> bool:
    """Whether the installed release meets a requirement."""
    return satisfied(requirement, installed_versions())


def libraries_of(patch: Patch, versions: Versions) -> list[str]:
    """The libraries that must be supported releases for `patch` to apply."""
    present = [library for library in patch.optional if versions[library]]
    return [*dict.fromkeys([patch.library, "torch", *(_parse(need).name for need in patch.needs), *present])]


def rule_out(patch: Patch, versions: Versions) -> tuple[State, str] | None:
    """The state and reason of a patch that version numbers alone exclude. None if they allow it."""
    libraries = libraries_of(patch, versions)
    for library in libraries:
        if versions[library] is None:
            return "unavailable", f"{library} is not installed"
    if fixed := next((each for each in patch.fixed_in.split(" or ") if each and satisfied(each, versions)), None):
        library = _parse(fixed).name
        return "upstream", f"{library} {versions[library]} does not have this fault"
    needs = (*(f"{library}>={OLDEST[library]}" for library in libraries), *patch.needs)
    unmet = {_parse(need).name: need for need in needs if not satisfied(need, versions)}
    reason = "; ".join(f"needs {need}, found {versions[library]}" for library, need in unmet.items())
    return ("incompatible", reason) if unmet else None
