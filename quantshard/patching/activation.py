"""Decides each patch's state and installs its hooks, either all at once or for the libraries imported so far."""

import importlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from quantshard import errors, log
from quantshard.patching import Hook, Patch, fallback, patcher, registry
from quantshard.patching.libraries import TRAINERS
from quantshard.patching.requirements import FSDP2_TORCH, State, installed_versions, libraries_of, rule_out, satisfied
from quantshard.patching.selection import Selection

MayImport = Callable[[str], bool]
"""Says whether a module may be imported now. Targets in other modules are assumed to exist, and are checked later."""
Verdict = tuple[State, str]
"""A state and the reason for it."""


@dataclass(frozen=True)
class PatchStatus:
    """The state of one patch in this process, and the reason for it."""

    id: str
    library: str
    state: State
    reason: str

    @property
    def is_in_effect(self) -> bool:
        return self.state in ("applied", "upstream")


decided: dict[str, PatchStatus] = {}
"""The state of each patch, by id. Empty until the patches are applied."""
_kept_for_saving: list[Hook] = []
"""The hooks that `reset` left installed. The next activation removes them first."""


class Activation:
    """Applies one selection of patches, in addition to those that were already applied when it was created."""

    def __init__(self, selection: Selection) -> None:
        self._selection, self._patches, self._versions = selection, registry.all_patches(), installed_versions()
        self._earlier = {entry.id for entry in decided.values() if entry.state == "applied"}
        self._installed: list[Hook] = []
        if unknown := sorted({*(selection.only or ()), *selection.skip} - self._patches.keys()):
            raise ValueError(f"unknown patch {unknown[0]!r}; the patches are {', '.join(self._patches)}")

    def decide(self, may_import: MayImport) -> dict[str, PatchStatus]:
        """Returns the state that each patch would get, or raises if the selection cannot be met. Installs nothing."""
        wanted, states = self._wanted(), dict[str, PatchStatus]()
        for patch in self._patches.values():
            if patch.id in self._earlier:
                verdict: Verdict | None = None
            elif patch.id in self._selection.skip:
                verdict = "skipped", "named in skip="
            elif patch.id not in wanted:
                verdict = "skipped", f"opt in with {patch.option}=True" if patch.option else "not named in only="
            else:
                verdict = self.obstacle(patch, states, may_import) or _unmet_dependency(patch, states)
            states[patch.id] = PatchStatus(patch.id, patch.library, *(verdict or ("applied", patch.symptom)))

        for patch_id in sorted({*(self._selection.only or ())} - {*self._selection.skip}):
            if not states[patch_id].is_in_effect:
                raise errors.IncompatiblePatchError(f"{patch_id} cannot be applied: {states[patch_id].reason}")
        # Strict mode fails early if no engine would shard. Without torch, a process loads no model.
        missing = {engine: missing_for(engine, states) for engine in fallback.ENGINE_PATCHES}
        if self._selection.strict and self._versions["torch"] and all(missing.values()):
            causes = (f"{name}: {each.id} is not applied ({each.reason})." for name, each in missing.items() if each)
            raise errors.UnsupportedSetupError(f"strict mode: no load would be sharded here. {' '.join(causes)}")
        return states

    def advance(self, may_import: MayImport = lambda module: True) -> None:
        """Installs the hooks of the applied patches, as far as `may_import` allows. It may be called again."""
        states = self.decide(may_import)
        hooks, failures = self._hooks_to_install(states, may_import)
        incompatible = [each for each in states.values() if each.state == "incompatible" and may_import(each.library)]
        moved = [self._describe(each) for each in incompatible if self._should_apply(each.id, may_import)]
        if (self._selection.strict or fallback.is_strict) and (failures or moved):
            raise errors.UnsupportedSetupError(f"strict mode: {' '.join(failures + moved)}")

        log.show_log()
        # A later import may have ruled out a patch whose hooks an earlier call installed.
        patcher.uninstall([*_kept_for_saving, *(hook for hook in self._installed if hook not in hooks)])
        _kept_for_saving.clear()
        self._installed += patcher.install(registry.in_wrapping_order(hooks, self._patches))
        patcher.applied_ids = {entry.id for entry in states.values() if entry.state == "applied"}
        patcher.applied_ids |= {each.beside for each in hooks if registry.is_shared(each, self._patches)}
        patcher.left_out = {entry.id: self._describe(entry) for entry in states.values() if not entry.is_in_effect}
        fallback.is_strict |= self._selection.strict
        decided.update(states)
        if os.environ.get("LOCAL_RANK", "0") in ("0", "-1"):  # Once for each host.
            for message in (*failures, *self._warnings(incompatible)):
                log.warn_once(message)

    def obstacle(self, patch: Patch, states: Mapping[str, PatchStatus], may_import: MayImport) -> Verdict | None:
        """Why the installed libraries cannot take `patch`, or do not need it. None if they can and do."""
        if verdict := rule_out(patch, self._versions):
            return verdict
        if error := _import_error(patch.library, may_import):
            return "unavailable", f"{patch.library} fails to import: {error}"
        with suppress(patcher.TargetMovedError):  # The diff has not landed.
            if patch.landed and all(may_import(_module_of(name)) and patcher.locate(name) for name in patch.landed):
                return "upstream", " and ".join(f"{name} is present" for name in patch.landed)
        try:
            for hook in self._due([hook for hook in patch.hooks if hook.required], states, may_import):
                patcher.check(hook)
            for name in (each for each in patch.uses if may_import(_module_of(each))):
                patcher.locate(name)
        except Exception as error:  # transformers imports lazily, so looking for a name can raise anything.
            return "incompatible", str(error)
        return None

    def _due(self, hooks: Iterable[Hook], states: Mapping[str, PatchStatus], may_import: MayImport) -> list[Hook]:
        """The hooks whose `when` and `beside` hold, and whose target may be imported now."""
        return [
            hook
            for hook in hooks
            if (not hook.when or satisfied(hook.when, self._versions))
            and (not hook.beside or (hook.beside in states and states[hook.beside].is_in_effect))
            and may_import(_module_of(hook.target))
        ]

    def _hooks_to_install(
        self, states: Mapping[str, PatchStatus], may_import: MayImport
    ) -> tuple[list[Hook], list[str]]:
        """The hooks that fit their targets, and a message for each that does not."""
        own = [hook for key, entry in states.items() if entry.state == "applied" for hook in self._patches[key].hooks]
        groups: list[Sequence[Hook]] = [*registry.common_hooks(with_patches=bool(own)), *([hook] for hook in own)]
        hooks, failures = [], []
        for group in (self._due(each, states, may_import) for each in groups):
            try:
                for hook in group:
                    patcher.check(hook)
                hooks += group
            except Exception as error:
                # A library that is missing or broken has no calls to wrap, and `status()` already says so.
                if not _import_error(_module_of(hook.target).partition(".")[0], may_import):
                    failures.append(f"the hook on {hook.target} is not installed ({error}).")
        return hooks, failures

    def _should_apply(self, patch_id: str, may_import: MayImport) -> bool:
        """Whether the patch's libraries are supported releases that import, so that only a moved name can stop it."""
        patch = self._patches[patch_id]
        libraries = libraries_of(patch, self._versions)
        return not (rule_out(patch, self._versions) or any(_import_error(each, may_import) for each in libraries))

    def _describe(self, entry: PatchStatus) -> str:
        symptom = self._patches[entry.id].symptom
        return f"{entry.id} is not applied ({entry.reason}).{symptom and f' As in stock: {symptom}.'}"

    def _warnings(self, incompatible: list[PatchStatus]) -> Iterable[str]:
        """One message for each cause. A torch that is too old only for FSDP2 is reported when FSDP2 starts.

        An old trainer is not reported, since other trainers import it for a few of its parts.
        """
        incompatible = [
            each
            for each in incompatible
            if not (each.library in TRAINERS and rule_out(self._patches[each.id], self._versions))
        ]
        reasons = {entry.reason for entry in incompatible if not entry.reason.startswith(f"needs {FSDP2_TORCH}")}
        for reason in sorted(reasons):
            first, *others = (entry for entry in incompatible if entry.reason == reason)
            more = " Nor are others, for the same reason: see `quantshard status`." if others else ""
            yield self._describe(first) + more

    def _wanted(self) -> set[str]:
        """The ids that the selection asks for, with those that they depend on, before `skip` is taken away."""
        only, patches = self._selection.only, self._patches
        wanted = {patch.id for patch in patches.values() if not patch.option} if only is None else set(only)
        wanted |= {"quantize_experts"} if self._selection.quantize_experts else set()
        for patch in reversed(patches.values()):
            if patch.id in wanted:
                wanted.update(other for other in (*patch.requires, *patch.extends) if not patches[other].option)
        return wanted


def reset() -> None:
    """Removes all hooks, except those that a model which is sharded now needs in order to be saved correctly."""
    needed = patcher.saving_hooks()
    patcher.uninstall()
    if needed:
        from quantshard.engines.sharding import any_sharded_model

        _kept_for_saving[:] = patcher.install(needed if any_sharded_model() else ())
    for state in (patcher.applied_ids, patcher.left_out, decided):
        state.clear()
    fallback.is_strict = False
    log.warn_once.cache_clear()


def _module_of(target: str) -> str:
    return target.partition(":")[0]


def _import_error(library: str, may_import: MayImport) -> Exception | None:
    """What importing `library` raises. DeepSpeed without a CUDA toolkit, for example, must not stop an FSDP job."""
    try:
        if may_import(library):
            importlib.import_module(library)
    except Exception as error:
        return error
    return None


def _unmet_dependency(patch: Patch, states: Mapping[str, PatchStatus]) -> Verdict | None:
    for other in patch.requires:
        if not states[other].is_in_effect:
            return "skipped", f"needs {other}, which is {states[other].state}"
    if patch.extends and not any(states[other].is_in_effect for other in patch.extends):
        return "skipped", f"needs one of {', '.join(patch.extends)}"
    return None


def missing_for(engine: str, states: Mapping[str, PatchStatus]) -> PatchStatus | None:
    """The first patch that a sharded load for `engine` needs and that is not in effect."""
    return next((states[each] for each in fallback.ENGINE_PATCHES[engine] if not states[each].is_in_effect), None)
