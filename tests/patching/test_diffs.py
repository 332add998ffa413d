"""Each patch has its diffs or its proposal, and each diff can go upstream alone, in any order."""

import re
import shutil
import subprocess

import pytest

from quantshard.patching import registry, requirements
from tools import diffs, patch_table, series

PATCHES = registry.all_patches()
CURRENT = {**requirements.OLDEST, **patch_table.pinned_sets()[-1]}
DIFFS = diffs.in_submit_order()
FOUNDING_REPORTS = ("transformers#30663", "transformers#31721", "transformers#30770", "DeepSpeed#5575")


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_a_patch_has_diffs_or_a_proposal_unless_upstream_has_merged_it(patch):
    projects = {diff.project for diff in DIFFS if diff.id == patch.id}
    assert projects <= {re.split("[.:]", name)[0] for name in patch.landed} and bool(projects) == bool(patch.landed)
    assert (diffs.PATCHES / f"proposals/{patch.id}.md").exists() == bool(patch.proposed_to)
    assert [bool(projects), bool(patch.proposed_to), bool(requirements.rule_out(patch, CURRENT))].count(True) == 1
    shares_hooks = any(registry.is_shared(hook, PATCHES) for hook in patch.hooks)
    assert patch.proposed_to or not shares_hooks, "only a feature may outlive the patches whose hooks it lists"


@pytest.mark.parametrize("report", FOUNDING_REPORTS)
def test_a_founding_report_has_a_diff(report):
    assert any(f"/{report.replace('#', '/issues/')}\n" in diff.message for diff in DIFFS)


def test_at_most_five_diffs_build_on_another():
    assert sum(bool(diff.depends) for diff in DIFFS) <= 5


@pytest.mark.parametrize("project", diffs.SOURCE_ROOTS)
def test_a_series_lists_its_diffs_with_the_small_ones_first(project):
    assert (diffs.PATCHES / project / "series").read_text() == series.listing(project), "run `make refresh-series`"
    drafted = {f"{diff.id}.{suffix}" for diff in diffs.of_project(project) for suffix in ("patch", "md")}
    assert {path.name for path in (diffs.PATCHES / project).iterdir()} == {"series", *drafted}


@pytest.mark.parametrize("diff", DIFFS, ids=str)
def test_a_diff_is_ready_for_a_reviewer(diff):
    text = diff.path.read_text()
    assert f"\nPatch-Id: {diff.id}\n" in diff.message
    assert f"\nBase-Version: {diff.project} {CURRENT[diff.project]}\n" in diff.message
    assert "\nBug: " in diff.message and "\nForwarded: " in diff.message
    assert "Signed-off-by" not in text
    assert "quantshard" not in text.split("\nSubject: ")[1].lower()
    assert len(diff.own_tests) == 1
    (landed,) = (name for name in PATCHES[diff.id].landed if name.startswith(diff.project))
    assert re.search(rf"^\+.*\b{re.split('[:.]', landed)[-1]}\b", text, flags=re.MULTILINE)


def assert_is_one_screen(path, *sections):
    lines = path.read_text().splitlines()
    assert len(lines) <= 50 and max(map(len, lines)) <= 120
    assert [line[3:] for line in lines if line.startswith("## ")] == list(sections)
    assert lines[-1].startswith("An AI model wrote")


@pytest.mark.parametrize("diff", DIFFS, ids=str)
def test_a_draft_fits_on_one_screen(diff):
    assert_is_one_screen(diff.path.with_suffix(".md"), "Problem", "Reproducer", "Change", "Figures")


@pytest.mark.parametrize("path", sorted(diffs.PATCHES.glob("proposals/*")), ids=lambda path: path.stem)
def test_a_proposal_fits_on_one_page(path):
    assert PATCHES[path.stem].proposed_to in requirements.OLDEST
    assert_is_one_screen(path, "Problem", "Proposal", "Evidence", "Questions for the maintainers")


def pinned_files(project, folder):
    """A tree with those files of the pinned release that its diffs change."""
    if (requirements.installed_versions()[project] or "").partition("+")[0] != CURRENT[project]:
        pytest.skip("the diffs are against the pinned release")
    root = diffs.SOURCE_ROOTS[project]
    for name in {name for diff in diffs.of_project(project) for name in diff.files if name.startswith(f"{root}/")}:
        if (source := series.installed_package(project) / name.removeprefix(f"{root}/")).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, folder / name)
    return folder


def patched_files(project, chosen, folder):
    tree = pinned_files(project, folder)
    for diff in diffs.with_dependencies(chosen):
        if diff.project == project:
            series.patch_tree(tree, diff)
    return {path.relative_to(tree): path.read_text() for path in tree.rglob("*.py")}


@pytest.mark.parametrize("diff", DIFFS, ids=str)
def test_a_diff_applies_by_itself(diff, tmp_path):
    for name, text in patched_files(diff.project, [diff], tmp_path).items():
        compile(text, name, "exec")


@pytest.mark.parametrize("project", diffs.SOURCE_ROOTS)
def test_a_series_gives_the_same_files_in_either_order(project, tmp_path):
    own = diffs.of_project(project)  # Between them, the two orders have each pair both ways round.
    assert patched_files(project, own, tmp_path / "forward") == patched_files(project, own[::-1], tmp_path / "back")


def test_a_diff_goes_into_a_checkout_and_comes_back_unchanged(tmp_path, monkeypatch):
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.invalid")
    tree, diff = pinned_files("bitsandbytes", tmp_path / "tree"), diffs.of_project("bitsandbytes")[-1]
    subprocess.run("git init -q && git add -A && git commit -qm base", shell=True, cwd=tree, check=True)
    expected = diff.path.read_text()
    series.apply(str(diff), tree)
    monkeypatch.setattr(diffs, "PATCHES", tmp_path / "patches")
    series.refresh("bitsandbytes", tree)
    assert diff.path.is_relative_to(tmp_path) and diff.path.read_text() == expected
