"""These tests need libraries that have merged diffs. `make upstream-check` makes those, and runs them."""

import os

from tests.support import merged

collect_ignore_glob = [] if merged.VARIABLE in os.environ else ["test_*.py"]
