"""Decides each patch's state, and puts its hooks in: all at once, or as far as the libraries have been imported."""

import functools
import importlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from quantshard import log
from quantshard.errors import IncompatiblePatchError, UnsupportedSetupError
from quantshard.patching import fallback, patcher, registry
from quantshard.patching.patch import Hook, Patch
from quantshard.patching.requirements import FSDP2_TORCH, State, Versions, installed_versions, rule_out, satisfied
from quantshard.patching.selection import Selection

MayImport = Callable[[str], bool]
"""Whether a module may be imported now. What lies in the others is taken on trust until it may."""
Verdict = tuple[State, str]


@dataclass(frozen=True)
class PatchStatus:
    id: str
    library: str
    state: State
    reason: str

    @property
    def is_in_effect(self) -> bool:
        return self.state in ("applied", "upstream")


decided: dict[str, PatchStatus] = {}
_left_in: list[Hook] = []
"""The hooks that `reset` has kept. The next activation starts without them."""


class Activation:
    """One selection on its way into the libraries. It adds to the patches that were on when it was made."""

    def __init__(self, selection: Selection) -> None:
        self._selection, self._patches, self._versions = selection, registry.all_patches(), installed_versions()
        self._can_hook = registry.can_import_patches()
        self._earlier = set(patcher.applied_ids)
        self._installed: list[Hook] = []
        if unknown := sorted({*(selection.only or ()), *selection.skip} - self._patches.keys()):
            raise ValueError(f"unknown patch {unknown[0]!r}; the patches are {', '.join(self._patches)}")

    def decide(self, may_import: MayImport) -> dict[str, PatchStatus]:
        """Raises if the selection cannot be honoured. It changes nothing."""
        wanted, states = self._wanted(), dict[str, PatchStatus]()
        kept = self._kept((wanted - {*self._selection.skip}) | self._earlier)
        for patch in self._patches.values():
            if patch.id in self._earlier:
                verdict: Verdict = "applied", patch.symptom
            elif patch.id in self._selection.skip:
                verdict = "skipped", "named in skip="
            elif patch.id not in wanted:
                verdict = "skipped", f"opt in with {patch.option}=True" if patch.option else "not named in only="
            else:
                record = replace(patch, landed=()) if patch.id in kept else patch
                found = obstacle(record, self._versions, states, may_import) or _unmet_dependency(patch, states)
                verdict = found or ("applied", patch.symptom)
            states[patch.id] = PatchStatus(patch.id, patch.library, *verdict)

        for patch_id in sorted({*(self._selection.only or ())} - {*self._selection.skip}):
            if not states[patch_id].is_in_effect:
                raise IncompatiblePatchError(f"{patch_id} cannot be applied: {states[patch_id].reason}")
        if self._selection.strict and self._versions["torch"]:  # Without torch, a process loads no model.
            _require_an_engine(states)
        return states

    def advance(self, may_import: MayImport = lambda module: True) -> None:
        states = self.decide(may_import)
        applied = [self._patches[entry.id] for entry in states.values() if entry.state == "applied"]
        due = functools.partial(_due_hooks, versions=self._versions, states=states, may_import=may_import)
        hooks = []
        for together in _common_hooks(bool(applied)) if self._can_hook else ():
            with suppress(Exception):  # The patches that need these targets report it.
                hooks += due(together)
        hooks += [hook for patch in applied for hook in due(patch.hooks)]

        log.show_log()
        patcher.uninstall(_left_in)
        _left_in.clear()
        patcher.uninstall([hook for hook in self._installed if hook not in hooks])  # A later import ruled these out.
        self._installed += patcher.install(hooks)
        patcher.applied_ids = {patch.id for patch in applied}
        patcher.left_out = {entry.id: self._describe(entry) for entry in states.values() if not entry.is_in_effect}
        fallback.is_strict |= self._selection.strict
        decided.update(states)
        self._warn([entry for entry in states.values() if entry.state == "incompatible" and may_import(entry.library)])

    def _describe(self, entry: PatchStatus) -> str:
        symptom = self._patches[entry.id].symptom
        return f"{entry.id} is not applied ({entry.reason}).{symptom and f' As in stock: {symptom}.'}"

    def _warn(self, incompatible: list[PatchStatus]) -> None:
        """Once for each cause and host. FSDP2's own floor matters to few jobs, and those hear when FSDP2 starts."""
        reasons = {entry.reason for entry in incompatible if not entry.reason.startswith(f"needs {FSDP2_TORCH}")}
        for reason in sorted(reasons) if os.environ.get("LOCAL_RANK", "0") in ("0", "-1") else ():
            first, *others = (entry for entry in incompatible if entry.reason == reason)
            more = " Nor are others, for the same reason: see `quantshard status`." if others else ""
            log.warn_once(self._describe(first) + more)

    def _kept(self, chosen: set[str]) -> set[str]:
        keepers = (self._patches[each] for each in chosen if self._patches[each].keeps)
        return {other for patch in keepers if not rule_out(patch, self._versions) for other in patch.keeps}

    def _wanted(self) -> set[str]:
        only, patches = self._selection.only, self._patches
        wanted = {patch.id for patch in patches.values() if not patch.option} if only is None else set(only)
        wanted |= {"quantize_experts"} if self._selection.quantize_experts else set()
        for patch in reversed(patches.values()):  # Those that it depends on come along.
            if patch.id in wanted:
                wanted.update(other for other in (*patch.requires, *patch.extends) if not patches[other].option)
        return wanted


def _common_hooks(with_patches: bool) -> list[Sequence[Hook]]:
    """Those that belong to no patch, in groups that go in whole or not at all."""
    from quantshard.loading import from_pretrained, whole_loads

    return [*([hook] for hook in whole_loads.HOOKS), from_pretrained.RENDEZVOUS_HOOKS if with_patches else ()]


def reset() -> None:
    """Take all hooks out, but for those without which a model that is sharded now would be saved wrongly."""
    needed = patcher.saving_hooks()
    patcher.uninstall()
    if needed:
        from quantshard.engines.sharded_models import any_sharded_model

        _left_in[:] = patcher.install(needed if any_sharded_model() else ())
    patcher.applied_ids.clear()
    patcher.left_out.clear()
    fallback.is_strict = False
    log.warn_once.cache_clear()
    decided.clear()


def obstacle(
    patch: Patch, versions: Versions, states: Mapping[str, PatchStatus], may_import: MayImport
) -> Verdict | None:
    if verdict := rule_out(patch, versions):
        return verdict
    try:
        if may_import(patch.library):
            importlib.import_module(patch.library)
    except Exception as error:  # DeepSpeed without a CUDA toolkit, say, must not stop an FSDP job.
        return "unavailable", f"{patch.library} fails to import: {error}"
    with suppress(patcher.TargetMovedError):
        if patch.landed and all(may_import(_module_of(name)) and patcher.locate(name) for name in patch.landed):
            return "upstream", " and ".join(f"{name} is present" for name in patch.landed)
    try:
        _due_hooks(patch.hooks, versions, states, may_import)
        for target in patch.uses:
            if may_import(_module_of(target)):
                patcher.locate(target)
    except Exception as error:  # transformers imports lazily, so looking for a name can raise anything.
        return "incompatible", str(error)
    return None


def _module_of(target: str) -> str:
    return target.partition(":")[0]


def _due_hooks(
    hooks: Iterable[Hook], versions: Versions, states: Mapping[str, PatchStatus], may_import: MayImport
) -> list[Hook]:
    """The hooks that these releases take, each checked against its target."""
    due = [
        hook
        for hook in hooks
        if (not hook.when or satisfied(hook.when, versions))
        and (not hook.beside or (hook.beside in states and states[hook.beside].is_in_effect))
        and may_import(_module_of(hook.target))
    ]
    for hook in due:
        if not patcher.is_installed(hook):
            patcher.check(hook)
    return due


def _unmet_dependency(patch: Patch, states: Mapping[str, PatchStatus]) -> Verdict | None:
    for other in patch.requires:
        if not states[other].is_in_effect:
            return "skipped", f"needs {other}, which is {states[other].state}"
    if patch.extends and not any(states[other].is_in_effect for other in patch.extends):
        return "skipped", f"needs one of {', '.join(patch.extends)}"
    return None


def missing_for(engine: str, states: Mapping[str, PatchStatus]) -> PatchStatus | None:
    """The patch for lack of which a load for `engine` would not be sharded."""
    return next((states[each] for each in fallback.ENGINE_PATCHES[engine] if not states[each].is_in_effect), None)


def _require_an_engine(states: Mapping[str, PatchStatus]) -> None:
    """Which engine the job will use is not known yet, but that does not matter if none would shard."""
    missing = {engine: entry for engine in fallback.ENGINE_PATCHES if (entry := missing_for(engine, states))}
    if len(missing) == len(fallback.ENGINE_PATCHES):
        causes = " ".join(
            f"{engine}: {entry.id} is not applied ({entry.reason})." for engine, entry in missing.items()
        )
        raise UnsupportedSetupError(f"strict mode: no load would be sharded here. {causes}")
