"""Checks the diffs on a copy of the installed libraries: python -m tools.upstream_check [LIBRARY ...]

The regression scenarios must hold with the diffs alone and with diffs and runtime patches together, and each diff's
own test must pass with it and fail without it. Naming libraries runs just their diffs' own tests.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import torch

from tools import series


def own_tests(diff: Path) -> list[str]:
    return re.findall(r"^--- /dev/null\n\+\+\+ b/(tests/\S*test_\w+\.py)$", diff.read_text(), flags=re.MULTILINE)


def _pytest(tree: Path, files: list[str], site: Path, *options: str) -> tuple[dict[str, int], str]:
    env = {**os.environ, "PYTHONPATH": str(site), "TORCHDYNAMO_DISABLE": "1", "USE_HUB_KERNELS": "0"}
    env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if not torch.cuda.is_available():
        env["DS_ACCELERATOR"] = "cpu"
    report = tree / "report.xml"
    command = [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", *options, *files]
    result = subprocess.run(command, cwd=tree, env=env, capture_output=True, text=True, timeout=900)
    suite = next(ElementTree.parse(report).iter("testsuite"))
    return {key: int(suite.attrib[key]) for key in ("tests", "failures", "errors", "skipped")}, result.stdout


def check_own_tests(library: str, folder: Path) -> list[str]:
    """Takes the series off from the top, trying each diff's test just after its diff has gone."""
    tree, site, diffs = folder / library, folder / "site", series.series(library)
    counts, output = _pytest(tree, [name for diff in diffs for name in own_tests(diff)], site)
    print(f"{library}, with its diffs: {counts}", flush=True)
    if counts["failures"] or counts["errors"] or counts["tests"] == counts["skipped"]:
        return [f"{library}: its own tests do not pass\n{output[-4000:]}"]
    problems = []
    for diff in reversed(diffs):
        tests = {name: (tree / name).read_text() for name in own_tests(diff)}
        series.patch_tree(tree, diff, reverse=True)
        for name, text in tests.items():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).write_text(text)
        counts, output = _pytest(tree, list(tests), site, "--exitfirst")
        print(f"{library}, before {diff.stem}: {counts}", flush=True)
        if not counts["failures"]:
            problems.append(f"{diff.stem}: no test of its own fails without it\n{output[-2000:]}")
        for name in tests:
            (tree / name).unlink()
    for diff in diffs:
        series.patch_tree(tree, diff)
    return problems


def main(libraries: list[str]) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        site = series.install(folder)
        problems = []
        if not libraries:
            env = {**os.environ, "QUANTSHARD_TEST_WAYS": "diff,both", "QUANTSHARD_DIFF_LIBRARIES": str(site)}
            command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow or rest", "tests/issues"]
            if subprocess.run(command, env=env).returncode:
                problems.append("a regression scenario fails with the diffs")
        for library in libraries or series.SOURCE_ROOTS:
            problems += check_own_tests(library, folder)
    raise SystemExit("\n\n".join(problems) or 0)


if __name__ == "__main__":
    main(sys.argv[1:])
