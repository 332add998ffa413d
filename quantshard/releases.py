"""Which library releases are installed, and what that means for a patch."""

from collections.abc import Mapping
from importlib import metadata
from typing import Literal

from packaging.requirements import Requirement
from packaging.version import Version

from quantshard.patch import Patch

State = Literal["applied", "upstream", "unavailable", "incompatible", "skipped"]
Versions = Mapping[str, str | None]

OLDEST = {
    "transformers": "4.41",
    "deepspeed": "0.14.4",
    "accelerate": "1.1",
    "bitsandbytes": "0.50",
    "peft": "0.11",
    "torch": "2.11",
}


def installed_versions() -> dict[str, str | None]:
    return {name: next((each.version for each in metadata.distributions(name=name)), None) for name in OLDEST}


def satisfied(requirement: str, versions: Versions) -> bool:
    """Dev builds count as the release that they lead to."""
    parsed = Requirement(requirement)
    version = versions[parsed.name]
    return version is not None and parsed.specifier.contains(Version(version).base_version)


def rule_out(patch: Patch, versions: Versions) -> tuple[State, str] | None:
    """The state and reason of a patch that version numbers alone exclude."""
    libraries = dict.fromkeys([patch.library, *(Requirement(need).name for need in patch.needs)])
    for library in libraries:
        if versions[library] is None:
            return "unavailable", f"{library} is not installed"
    if patch.fixed_in and satisfied(patch.fixed_in, versions):
        library = Requirement(patch.fixed_in).name
        return "upstream", f"{library} {versions[library]} does not have this fault"
    for need in (*(f"{library}>={OLDEST[library]}" for library in libraries), *patch.needs):
        if not satisfied(need, versions):
            return "incompatible", f"needs {need}, found {versions[Requirement(need).name]}"
    return None
