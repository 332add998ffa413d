"""Libraries that have merged some of the diffs: the copies in QUANTSHARD_DIFF_LIBRARIES, from `tools.series`."""

import dataclasses
import importlib
import os
from pathlib import Path

from tools import diffs, series

WAYS = ("diff", "both", "renamed", "default")
VARIABLE = "QUANTSHARD_DIFF_LIBRARIES"


def site():
    return os.environ[VARIABLE]


def installed():
    return {diffs.Diff(*name.split("/")) for name in Path(site(), series.INSTALLED).read_text().split()}


def has(patch_id):
    """Whether they have all of a patch's diffs."""
    own = {diff for diff in diffs.every_diff() if diff.id == patch_id}
    return bool(own) and own <= installed()


def keepers():
    """The features that list a merged patch's hooks. With these skipped, the diff alone does that patch's work."""
    from quantshard.patching import registry

    patches = registry.all_patches()
    return [
        patch.id
        for patch in patches.values()
        if any(has(each) for each in {hook.beside for hook in patch.hooks if registry.is_shared(hook, patches)})
    ]


def assert_imported():
    for project in {diff.project for diff in installed()}:
        assert importlib.import_module(project).__file__.startswith(site()), project


def miss_the_names():
    """As if the maintainers had renamed whatever `landed` looks for."""
    from quantshard.patching import registry

    for patch in registry.all_patches().values():
        renamed = tuple(f"{name}_renamed" for name in patch.landed)
        importlib.import_module(patch.module).PATCH = dataclasses.replace(patch, landed=renamed)
