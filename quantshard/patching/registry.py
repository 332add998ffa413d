"""Finds every patch: each public module of a `<library>_ext` package is one."""

import importlib
import pkgutil
from graphlib import TopologicalSorter

from quantshard.patching import requirements
from quantshard.patching.libraries import LIBRARIES
from quantshard.patching.patch import Patch


def all_patches() -> dict[str, Patch]:
    """By id, each after those that it requires or extends."""
    modules = {
        module.name: f"{library}_ext.{module.name}"
        for library in LIBRARIES
        for module in pkgutil.iter_modules(importlib.import_module(f"{library}_ext").__path__)
        if not module.name.startswith("_")
    }
    if not can_import_patches():
        return {patch_id: Patch(module, symptom="", hooks=()) for patch_id, module in modules.items()}
    patches = {patch_id: importlib.import_module(module).PATCH for patch_id, module in modules.items()}
    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(patches, ()))
    for patch in patches.values():
        sorter.add(patch.id, *patch.requires, *patch.extends)
    return {patch_id: patches[patch_id] for patch_id in sorter.static_order()}


def can_import_patches() -> bool:
    """Without torch, or far below its floor, they cannot be. Each is then ruled out by its name alone."""
    try:
        importlib.import_module("quantshard.formats")
    except (ImportError, AttributeError):
        if requirements.satisfied(f"torch>={requirements.OLDEST['torch']}", requirements.installed_versions()):
            raise
        return False
    return True
