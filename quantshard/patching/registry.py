"""Finds every patch, and fixes the order of their hooks.

Each public module of a `<library>_ext` package is a patch.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter

from quantshard.patching import Hook, Patch, requirements
from quantshard.patching.libraries import LIBRARIES

PREPROCESS_ORDER = (
    "quantshard.loading.whole_loads",  # Reports an unsharded load before the ranks wait for each other.
    "quantshard.loading.from_pretrained",  # Picks the engine, and afterwards starts the sharded load.
    "transformers_ext.keep_heads_unquantized",  # Changes the config before any layer is replaced.
    "transformers_ext.warn_unquantized_experts",  # Counts bytes after the layers are replaced.
    "quantshard.loading.stock_or_packed",  # Prepares transformers' own quantizer for the format.
    "transformers_ext.quantize_experts",  # Must see whether a sharded load has started.
    "trl_ext.check_adapter_before_load",  # Copies the model before its layers are replaced.
)
"""The modules that wrap `HfQuantizer.preprocess_model`, from the innermost wrapper to the outermost."""


def all_patches() -> dict[str, Patch]:
    """Every patch by id, each after the patches that it requires or extends."""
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


def common_hooks(with_patches: bool) -> list[Sequence[Hook]]:
    """The hooks that belong to no patch. Each group is installed completely or not at all."""
    if not can_import_patches():
        return []
    from quantshard.loading import from_pretrained, whole_loads

    return [*([hook] for hook in whole_loads.HOOKS), from_pretrained.RENDEZVOUS_HOOKS if with_patches else ()]


def is_shared(hook: Hook, patches: Mapping[str, Patch]) -> bool:
    """Whether `hook` comes from another patch's `shared_hooks`."""
    return bool(hook.beside) and hook in patches[hook.beside].hooks


def in_wrapping_order(hooks: Sequence[Hook], patches: Mapping[str, Patch]) -> list[Hook]:
    """Sorts hooks from the innermost to the outermost, in an order that does not depend on which patches are on.

    The common hooks come first, and then each patch's own, as in `all_patches`. `innermost` and
    `PREPROCESS_ORDER` override that.
    """
    own = ([hook for hook in patch.hooks if not is_shared(hook, patches)] for patch in patches.values())
    every = dict.fromkeys([*(hook for group in (*common_hooks(True), *own) for hook in group), *hooks])
    return sorted(
        filter(set(hooks).__contains__, every), key=lambda hook: (not hook.innermost, _preprocess_position(hook))
    )


def wrapper_module(hook: Hook) -> str:
    """The name of the module that defines a hook's wrapper."""
    wrapper = inspect.unwrap(hook.wrapper)
    return getattr(wrapper, "func", wrapper).__module__


def _preprocess_position(hook: Hook) -> int:
    is_listed = hook.target.endswith(".preprocess_model") and wrapper_module(hook) in PREPROCESS_ORDER
    return PREPROCESS_ORDER.index(wrapper_module(hook)) if is_listed else len(PREPROCESS_ORDER)


def can_import_patches() -> bool:
    """Whether the patch modules can be imported.

    They cannot without torch, or with a very old one, and each patch is then ruled out by its library's version alone.
    """
    try:
        importlib.import_module("quantshard.formats")
    except (ImportError, AttributeError):
        if requirements.is_installed(f"torch>={requirements.OLDEST['torch']}"):
            raise
        return False
    return True
