"""Moves the diffs in patches/<library>/ to and from a git checkout, or onto a copy of the installed libraries.

python -m tools.series apply LIBRARY CHECKOUT      one commit per diff, on top of HEAD
python -m tools.series refresh LIBRARY CHECKOUT    rewrite the diffs from the commits that have a Patch-Id
python -m tools.series install FOLDER              patched copies of all libraries, importable from FOLDER/site
"""

import email
import email.policy
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

PATCHES = Path(__file__).parents[1] / "patches"
SOURCE_ROOTS = {
    "bitsandbytes": "bitsandbytes",
    "deepspeed": "deepspeed",
    "transformers": "src/transformers",
    "accelerate": "src/accelerate",
    "peft": "src/peft",
}
# Whoever submits a diff becomes its author; `apply` commits under their name.
_FROM = "From: quantshard <quantshard@example.invalid>"


def series(library: str) -> list[Path]:
    listing = PATCHES / library / "series"
    return [PATCHES / library / name for name in listing.read_text().split()] if listing.exists() else []


def _git(checkout: Path, *arguments: str, stdin: str | None = None) -> str:
    command = ["git", "-C", str(checkout), *arguments]
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout


def _require_top_level(checkout: Path) -> None:
    # In a subfolder of another repository, `git apply` changes nothing and still succeeds.
    if not (checkout / ".git").exists():
        raise SystemExit(f"{checkout} is not the top of a git checkout")


def apply(library: str, checkout: Path) -> None:
    _require_top_level(checkout)
    if _git(checkout, "status", "--porcelain", "--untracked-files=no"):
        raise SystemExit(f"{checkout} has uncommitted changes")
    for diff in series(library):
        header, body = diff.read_text().split("\n\n", 1)
        subject = str(email.message_from_string(header, policy=email.policy.default)["Subject"])
        message = subject.removeprefix("[PATCH] ") + "\n\n" + body.split("\n---\n")[0]
        _git(checkout, "apply", "--index", "--3way", str(diff))
        _git(checkout, "commit", "--quiet", "--no-verify", "--file", "-", stdin=message)


def refresh(library: str, checkout: Path) -> None:
    _require_top_level(checkout)
    diffs = {}
    for commit in _git(checkout, "log", "--reverse", "--format=%H", "--grep=^Patch-Id: ").split():
        text = _git(checkout, "format-patch", "-1", "--stdout", "--zero-commit", "--no-signature", commit)
        text = re.sub(r"^From: .*(\n .*)*\nDate: .*$", _FROM, text, count=1, flags=re.MULTILINE)
        diffs[re.findall(r"^Patch-Id: (\w+)$", text, flags=re.MULTILINE)[0] + ".patch"] = text
    if not diffs:
        raise SystemExit(f"{checkout} has no commit with a Patch-Id line")
    (PATCHES / library).mkdir(parents=True, exist_ok=True)
    for name, text in diffs.items():
        (PATCHES / library / name).write_text(text)
    (PATCHES / library / "series").write_text("".join(f"{name}\n" for name in diffs))


def _link_or_copy(source: str, target: str) -> None:
    """Sources are copied, so that no edit can reach the installed package."""
    if ".so" in Path(source).suffixes:
        os.symlink(source, target)
    else:
        shutil.copy2(source, target)


def copy_library(library: str, folder: Path) -> Path:
    """Lay the installed package out like its repository, under `folder`."""
    spec = importlib.util.find_spec(library)
    assert spec is not None and spec.origin is not None, f"{library} is not installed"
    tree = folder / library
    shutil.copytree(Path(spec.origin).parent, tree / SOURCE_ROOTS[library], copy_function=_link_or_copy)
    (folder / "site").mkdir(exist_ok=True)
    (folder / "site" / library).symlink_to(Path("..", library, SOURCE_ROOTS[library]))
    return tree


def patch_tree(tree: Path, diff: Path, reverse: bool = False) -> None:
    options = ["-p1", "--fuzz=0", "--silent", "--no-backup-if-mismatch", "--reverse" if reverse else "--forward"]
    subprocess.run(["patch", *options, "--input", str(diff)], cwd=tree, check=True)


def install(folder: Path) -> Path:
    """Returns the entry for PYTHONPATH."""
    for library in SOURCE_ROOTS:
        tree = copy_library(library, folder)
        for diff in series(library):
            patch_tree(tree, diff)
    return folder / "site"


def main(arguments: list[str]) -> None:
    match arguments:
        case ["apply", library, checkout] if library in SOURCE_ROOTS:
            apply(library, Path(checkout))
        case ["refresh", library, checkout] if library in SOURCE_ROOTS:
            refresh(library, Path(checkout))
        case ["install", folder]:
            print(install(Path(folder).resolve()))
        case _:
            raise SystemExit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
