"""Moves the diffs in patches/<project>/ to and from a git checkout, or onto a copy of the installed libraries.

python -m tools.series apply PROJECT[/ID] CHECKOUT         one commit per diff, on top of HEAD
python -m tools.series refresh PROJECT CHECKOUT            rewrite the diffs from the commits that have a Patch-Id
python -m tools.series install FOLDER [PROJECT[/ID] ...]   patched copies, importable from FOLDER/site
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tools import diffs
from tools.diffs import SOURCE_ROOTS, Diff

INSTALLED = "diffs.txt"
"""The file in a site that lists its diffs."""
# Whoever submits a diff becomes its author; `apply` commits under their name.
_FROM = "From: quantshard <quantshard@example.invalid>"


def _git(checkout: Path, *arguments: str, stdin: str | None = None) -> str:
    command = ["git", "-C", str(checkout), *arguments]
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout


def _require_top_level(checkout: Path) -> None:
    # In a subfolder of another repository, `git apply` changes nothing and still succeeds.
    if not (checkout / ".git").exists():
        raise SystemExit(f"{checkout} is not the top of a git checkout")


def apply(name: str, checkout: Path) -> None:
    """Commits the diffs of `project` or `project/id` to a checkout of that project."""
    _require_top_level(checkout)
    if _git(checkout, "status", "--porcelain", "--untracked-files=no"):
        raise SystemExit(f"{checkout} has uncommitted changes")
    for diff in diffs.named([name]):
        if diff.project == name.partition("/")[0]:
            _git(checkout, "apply", "--index", "--3way", str(diff.path))
            _git(checkout, "commit", "--quiet", "--no-verify", "--file", "-", stdin=diff.message)


def refresh(project: str, checkout: Path) -> None:
    """Rewrites a project's diffs from the checkout's commits that have a `Patch-Id` line."""
    _require_top_level(checkout)
    if not (commits := _git(checkout, "log", "--reverse", "--format=%H", "--grep=^Patch-Id: ").split()):
        raise SystemExit(f"{checkout} has no commit with a Patch-Id line")
    (diffs.PATCHES / project).mkdir(parents=True, exist_ok=True)
    for commit in commits:
        text = _git(checkout, "format-patch", "-1", "--stdout", "--zero-commit", "--no-signature", commit)
        text = re.sub(r"^From: .*(\n .*)*\nDate: .*$", _FROM, text, count=1, flags=re.MULTILINE)
        Diff(project, re.findall(r"^Patch-Id: (\w+)$", text, flags=re.MULTILINE)[0]).path.write_text(text)
    (diffs.PATCHES / project / "series").write_text(listing(project))


def listing(project: str) -> str:
    """The project's `series` file."""
    return "".join(f"{diff.path.name}\n" for diff in diffs.of_project(project))


def _link_or_copy(source: str, target: str) -> None:
    """Links a shared library, and copies any other file, so that no edit can reach the installed package."""
    if ".so" in Path(source).suffixes:
        os.symlink(source, target)
    else:
        shutil.copy2(source, target)


def installed_package(project: str) -> Path:
    spec = importlib.util.find_spec(project)
    assert spec is not None and spec.origin is not None, f"{project} is not installed"
    return Path(spec.origin).parent


def copy_library(project: str, folder: Path) -> Path:
    """Lay the installed package out like its repository, under `folder`."""
    package, tree = installed_package(project), folder / project
    root = tree / SOURCE_ROOTS[project]
    if project == "torch":  # It is large, its diffs stay in this one folder, and its binaries need their neighbours.
        shutil.copytree(package / "distributed", root / "distributed")
        for entry in package.iterdir():
            if entry.name != "distributed":
                (root / entry.name).symlink_to(entry)
    else:
        shutil.copytree(package, root, copy_function=_link_or_copy)
    (folder / "site").mkdir(exist_ok=True)
    (folder / "site" / project).symlink_to(Path("..", project, SOURCE_ROOTS[project]))
    return tree


def patch_tree(tree: Path, diff: Diff, reverse: bool = False) -> None:
    """Applies a diff to a copy of its project, or with `reverse` removes it."""
    options = ["-p1", "--fuzz=0", "--silent", "--no-backup-if-mismatch", "--reverse" if reverse else "--forward"]
    subprocess.run(["patch", *options, "--input", str(diff.path)], cwd=tree, check=True)


def install(folder: Path, chosen: Sequence[Diff]) -> Path:
    """Copies the projects of these diffs into `folder`, and applies the diffs. Returns the entry for PYTHONPATH."""
    trees = {project: copy_library(project, folder) for project in {diff.project for diff in chosen}}
    for diff in chosen:
        patch_tree(trees[diff.project], diff)
    (folder / "site" / INSTALLED).write_text("".join(f"{diff}\n" for diff in chosen))
    return folder / "site"


def main(arguments: list[str]) -> None:
    match arguments:
        case ["apply", name, checkout]:
            apply(name, Path(checkout))
        case ["refresh", project, checkout] if project in SOURCE_ROOTS:
            refresh(project, Path(checkout))
        case ["install", folder, *names]:
            print(install(Path(folder).resolve(), diffs.named(names or SOURCE_ROOTS)))
        case _:
            raise SystemExit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
