"""Decides each patch's state, and applies or removes the patches."""

import importlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from quantshard import catalogue, ledger, log
from quantshard.patch import Hook, Patch
from quantshard.releases import State, Versions, installed_versions, rule_out, satisfied


class IncompatiblePatchError(RuntimeError):
    """A patch that was asked for by name cannot be applied."""


@dataclass(frozen=True)
class PatchStatus:
    id: str
    library: str
    state: State
    reason: str


_decided: dict[str, PatchStatus] = {}


def apply_patches(
    only: Iterable[str] | None = None, skip: Iterable[str] = (), *, quantize_experts: bool = False
) -> dict[str, PatchStatus]:
    """Apply the patches that the installed libraries need, and return `status()`.

    `only` names patches that must apply (those that they depend on come along), and `skip` names patches to leave
    out. `quantize_experts` also quantizes the fused experts of MoE models, which changes the numbers.
    A later call adds to an earlier one.
    """
    from quantshard.loading.from_pretrained import AGREEMENT_HOOKS

    patches, versions = catalogue.all_patches(), installed_versions()
    named = set() if only is None else _known_ids(only, patches)
    skipped = _known_ids(skip, patches)
    wanted = {patch.id for patch in patches.values() if not patch.option} if only is None else set()
    wanted |= named | ({"quantize_experts"} if quantize_experts else set())
    for patch in reversed(patches.values()):  # Those that it depends on come along.
        if patch.id in wanted:
            wanted.update(other for other in (*patch.requires, *patch.extends) if not patches[other].option)

    decided: dict[str, PatchStatus] = {}
    for patch in patches.values():
        if ledger.is_applied(patch.id):
            verdict: tuple[State, str] = "applied", patch.symptom
        elif patch.id in skipped:
            verdict = "skipped", "named in skip="
        elif patch.id not in wanted:
            verdict = "skipped", f"opt in with {patch.option}=True" if patch.option else "not named in only="
        else:
            verdict = _obstacle(patch, versions) or _unmet_dependency(patch, decided) or ("applied", patch.symptom)
        decided[patch.id] = PatchStatus(patch.id, patch.library, *verdict)

    for patch_id in sorted(named - skipped):
        if decided[patch_id].state not in ("applied", "upstream"):
            raise IncompatiblePatchError(f"{patch_id} cannot be applied: {decided[patch_id].reason}")

    log.show_log()
    with suppress(Exception):  # The patches that need these hooks report it.
        if any(entry.state == "applied" for entry in decided.values()):
            ledger.install(_hooks_for(AGREEMENT_HOOKS, versions))
    for entry in decided.values():
        if entry.state == "applied":
            ledger.install(_hooks_for(patches[entry.id].hooks, versions))
            ledger.applied_ids.add(entry.id)
        elif entry.state == "incompatible":
            log.warn_once(f"{entry.id} is not applied ({entry.reason}). As in stock: {patches[entry.id].symptom}.")
    _decided.update(decided)
    return status()


def remove_patches() -> None:
    """Give the libraries their own functions back. Models that are already sharded stay sharded."""
    ledger.uninstall()
    ledger.applied_ids.clear()
    log.warn_once.cache_clear()
    _decided.clear()


def status() -> dict[str, PatchStatus]:
    """Each patch's state and the reason for it, by id."""
    if _decided:
        return dict(_decided)
    versions = installed_versions()
    idle: tuple[State, str] = "skipped", "apply_patches() has not been called"
    return {
        patch.id: PatchStatus(patch.id, patch.library, *(_obstacle(patch, versions) or idle))
        for patch in catalogue.all_patches().values()
    }


def _known_ids(ids: Iterable[str], patches: dict[str, Patch]) -> set[str]:
    chosen = {ids} if isinstance(ids, str) else set(ids)
    if unknown := sorted(chosen - patches.keys()):
        raise ValueError(f"unknown patch {unknown[0]!r}; the patches are {', '.join(patches)}")
    return chosen


def _hooks_for(hooks: Iterable[Hook], versions: Versions) -> list[Hook]:
    """The hooks that these releases take, each checked against its target."""
    chosen = [hook for hook in hooks if not hook.when or satisfied(hook.when, versions)]
    for hook in chosen:
        ledger.check(hook)
    return chosen


def _obstacle(patch: Patch, versions: Versions) -> tuple[State, str] | None:
    if verdict := rule_out(patch, versions):
        return verdict
    try:
        importlib.import_module(patch.library)
    except Exception as error:  # DeepSpeed without a CUDA toolkit, say, must not stop an FSDP job.
        return "unavailable", f"{patch.library} fails to import: {error}"
    with suppress(ledger.TargetMovedError):
        if patch.landed and ledger.locate(patch.landed):
            return "upstream", f"{patch.landed} is present"
    try:
        _hooks_for(patch.hooks, versions)
        for target in patch.uses:
            ledger.locate(target)
    except Exception as error:  # transformers imports lazily, so looking for a name can raise anything.
        return "incompatible", str(error)
    return None


def _unmet_dependency(patch: Patch, decided: dict[str, PatchStatus]) -> tuple[State, str] | None:
    for other in patch.requires:
        if decided[other].state not in ("applied", "upstream"):
            return "skipped", f"needs {other}, which is {decided[other].state}"
    if patch.extends and not any(decided[other].state == "applied" for other in patch.extends):
        return "skipped", f"needs one of {', '.join(patch.extends)}"
    return None
