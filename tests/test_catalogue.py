"""One id names a patch's module, regression test, diff, draft and row in the docs."""

import json
import re
import subprocess

import pytest

from benchmarks import report
from quantshard import catalogue, releases
from tests.support.ranks import ROOT
from tools import patch_table, series, upstream_check

PATCHES = catalogue.all_patches()
CURRENT = patch_table.pinned_sets()[-1]
LIFTED = [patch for patch in PATCHES.values() if patch.landed and releases.rule_out(patch, CURRENT) is None]


def test_each_module_is_named_after_its_patch_and_has_a_regression_test():
    modules = {f"{path.parent.name}.{path.stem}" for path in ROOT.glob("*_ext/[!_]*.py")}
    assert modules == {f"{patch.library}_ext.{patch.id}" for patch in PATCHES.values()}
    tests = "".join(path.read_text() for path in ROOT.glob("tests/issues/*.py"))
    assert set(re.findall(r'shows_fault\(way, "(\w+)"\)', tests)) == set(PATCHES)


@pytest.mark.parametrize("library", series.SOURCE_ROOTS)
def test_a_series_has_a_diff_and_a_draft_for_each_lifted_patch(library):
    ids = sorted(patch.id for patch in LIFTED if patch.library == library)
    assert sorted(diff.stem for diff in series.series(library)) == ids
    files = {path.name for path in (series.PATCHES / library).iterdir()}
    assert files == {"series", *(f"{name}.{suffix}" for name in ids for suffix in ("patch", "md"))}


@pytest.mark.parametrize("patch", LIFTED, ids=lambda patch: patch.id)
def test_a_diff_stands_on_its_own(patch):
    diff = series.PATCHES / patch.library / f"{patch.id}.patch"
    text = diff.read_text()
    assert f"\nPatch-Id: {patch.id}\n" in text
    assert re.search(rf"^Base-Version: \w+ {CURRENT[patch.library]}$", text, flags=re.MULTILINE)
    assert "\nBug: " in text
    assert "\nForwarded: " in text
    assert "Signed-off-by" not in text
    assert "quantshard" not in text.split("\nSubject: ")[1].lower()
    assert len(upstream_check.own_tests(diff)) == 1
    assert re.search(rf"^\+.*\b{re.split('[:.]', patch.landed)[-1]}\b", text, flags=re.MULTILINE)
    assert re.search(r"\bAI model\b", diff.with_suffix(".md").read_text())


def test_a_series_goes_into_a_checkout_and_comes_back_unchanged(tmp_path, monkeypatch):
    if releases.installed_versions()["bitsandbytes"] != CURRENT["bitsandbytes"]:
        pytest.skip("the diffs are against the pinned release")
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.invalid")
    tree = series.copy_library("bitsandbytes", tmp_path)
    subprocess.run("git init -q && git add -A && git commit -qm base", shell=True, cwd=tree, check=True)
    expected = [diff.read_text() for diff in series.series("bitsandbytes")]
    series.apply("bitsandbytes", tree)
    monkeypatch.setattr(series, "PATCHES", tmp_path / "patches")
    series.refresh("bitsandbytes", tree)
    assert [diff.read_text() for diff in series.series("bitsandbytes")] == expected


def test_the_generated_docs_are_current():
    page = patch_table.PAGE.read_text()
    assert patch_table.render(page) == page, "run `make docs`"
    page = (ROOT / "docs/benchmarks.md").read_text()
    assert report.render(json.loads((ROOT / "benchmarks/results.json").read_text()), page) == page, "run `make docs`"
