"""Runs the regression scenarios on copies of the installed libraries that have the diffs. Arguments go to pytest.

They must hold with the diffs and no quantshard, with one project's diffs and the runtime patches for the others, and
with every runtime patch on top of its own diff.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools import diffs, series


def main(arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        site = series.install(Path(folder).resolve(), diffs.in_submit_order())
        env = {**os.environ, "QUANTSHARD_TEST_WAYS": "diff,both,renamed", "QUANTSHARD_DIFF_LIBRARIES": str(site)}
        # tests/merged runs the cases of the way `both`, for one project at a time.
        selection = ["-m", "not slow or rest", "-k", "not _both", *(arguments or ["tests/issues", "tests/merged"])]
        raise SystemExit(subprocess.run([sys.executable, "-m", "pytest", "-q", *selection], env=env).returncode)


if __name__ == "__main__":
    main(sys.argv[1:])
