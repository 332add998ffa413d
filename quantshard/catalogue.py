"""Finds every patch: each public module of a `<library>_ext` package is one."""

import importlib
import pkgutil
from graphlib import TopologicalSorter

from quantshard.libraries import LIBRARIES
from quantshard.patch import Patch


def all_patches() -> dict[str, Patch]:
    """By id, each after those that it requires or extends."""
    importlib.import_module("quantshard.formats")
    patches = {
        module.name: importlib.import_module(f"{library}_ext.{module.name}").PATCH
        for library in LIBRARIES
        for module in pkgutil.iter_modules(importlib.import_module(f"{library}_ext").__path__)
        if not module.name.startswith("_")
    }
    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(patches, ()))
    for patch in patches.values():
        sorter.add(patch.id, *patch.requires, *patch.extends)
    return {patch_id: patches[patch_id] for patch_id in sorter.static_order()}
