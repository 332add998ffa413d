"""One id names a patch's module, regression test and row in the docs."""

import json
import re

from benchmarks import report
from quantshard.patching import registry
from tests.support.ranks import ROOT
from tools import patch_table

PATCHES = registry.all_patches()


def test_each_module_is_named_after_its_patch_and_has_a_regression_test():
    modules = {f"{path.parent.name}.{path.stem}" for path in ROOT.glob("*_ext/[!_]*.py")}
    assert modules == {f"{patch.library}_ext.{patch.id}" for patch in PATCHES.values()}
    tests = "".join(path.read_text() for path in ROOT.glob("tests/issues/*.py"))
    assert set(re.findall(r'shows_fault\(way, "(\w+)"\)', tests)) == set(PATCHES)


def test_the_generated_docs_are_current():
    for path, render in patch_table.PAGES.items():
        assert render(path.read_text()) == path.read_text(), "run `make docs`"
    page = (ROOT / "docs/benchmarks.md").read_text()
    assert report.render(json.loads((ROOT / "benchmarks/results.json").read_text()), page) == page, "run `make docs`"
