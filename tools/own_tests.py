"""Runs each diff's own test on a copy of the installed libraries that has only that diff and its dependencies.

It must pass there, and fail once the diff is taken off again.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import torch

from tools import diffs, series
from tools.diffs import Diff

HELPERS_IN_REPOSITORY = ("bitsandbytes", "deepspeed", "peft")
"""The projects whose test helpers are only in their repository. The others ship theirs in the package."""


def _pytest(folder: Path, diff: Diff, *options: str) -> tuple[dict[str, int], str]:
    """Runs a diff's own tests on the copy in `folder`. Returns pytest's counts and its output."""
    tree, report = folder / diff.project, folder / "report.xml"
    path = [str(folder / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(path), "TORCHDYNAMO_DISABLE": "1", "USE_HUB_KERNELS": "0"}
    env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])  # For `accelerate launch`.
    if not torch.cuda.is_available():
        env |= {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": "2"}  # DeepSpeed's CPU devices.
    command = [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", *options]
    result = subprocess.run([*command, *diff.own_tests], cwd=tree, env=env, capture_output=True, text=True)
    if not report.exists():
        raise SystemExit(f"{diff}: pytest did not start\n{result.stdout}{result.stderr}")
    suite = next(ElementTree.parse(report).iter("testsuite"))
    report.unlink()
    return {key: int(suite.attrib[key]) for key in ("tests", "failures", "errors", "skipped")}, result.stdout


def problem_of(diff: Diff, checkouts: Path | None, tries_without: bool) -> str | None:
    """What is wrong with a diff's own test, or None. With `tries_without`, it must also fail without the diff."""
    # Always the same folder, or DeepSpeed would compile its operators anew for each diff.
    folder = Path.home() / ".cache/quantshard/own-tests" / diff.project
    shutil.rmtree(folder, ignore_errors=True)
    tree = folder / diff.project
    if checkouts and diff.project in HELPERS_IN_REPOSITORY:
        own = shutil.ignore_patterns(*(Path(name).name for name in diff.own_tests))
        shutil.copytree(checkouts / diff.project / "tests", tree / "tests", ignore=own)
    series.install(folder, diffs.with_dependencies([diff]))
    counts, output = _pytest(folder, diff)
    print(f"{diff}, with it: {counts}", flush=True)
    if counts["failures"] or counts["errors"]:
        return f"{diff}: its own test does not pass\n{output[-6000:]}"
    if counts["tests"] == counts["skipped"]:
        return f"{diff}: all of its own test is skipped here"
    if not tries_without:
        return None
    tests = {tree / name: (tree / name).read_text() for name in diff.own_tests}
    series.patch_tree(tree, diff, reverse=True)
    for path, text in tests.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    counts, output = _pytest(folder, diff, "--exitfirst")
    print(f"{diff}, without it: {counts}", flush=True)
    return None if counts["failures"] else f"{diff}: its own test does not fail without it\n{output[-2000:]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="PROJECT or PROJECT/ID; all by default")
    parser.add_argument("--checkouts", type=Path, help=f"a folder with clones of {', '.join(HELPERS_IN_REPOSITORY)}")
    parser.add_argument("--only-with", action="store_true", help="do not try the tests without their diffs")
    options = parser.parse_args()
    names, problems = set(options.names or diffs.SOURCE_ROOTS), []
    for diff in diffs.named(names):
        if not names & {diff.project, str(diff)}:
            continue
        if diff.project in HELPERS_IN_REPOSITORY and not options.checkouts:
            problems.append(f"{diff}: not run, as its test helpers need --checkouts")
        elif problem := problem_of(diff, options.checkouts, not options.only_with):
            problems.append(problem)
    raise SystemExit("\n\n".join(problems) or 0)


if __name__ == "__main__":
    main()
