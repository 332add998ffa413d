"""Each patch's regression test fails when only that patch is skipped."""

import importlib
import inspect

import pytest

from quantshard import catalogue
from tests.support import ranks


def patched_cases(patch_id):
    for path in sorted(ranks.ROOT.glob("tests/issues/test_*.py")):
        for name, case in vars(importlib.import_module(f"tests.issues.{path.stem}")).items():
            is_patched_case = name.startswith("test_") and name.endswith("_patched") and case
            if is_patched_case and f'shows_fault(way, "{patch_id}")' in inspect.getsource(case):
                yield case


@pytest.mark.slow
@pytest.mark.parametrize("patch_id", catalogue.all_patches())
def test_a_regression_test_fails_without_its_patch(patch_id, monkeypatch):
    if not ranks.needed(patch_id):
        pytest.skip("these releases do not have the fault")
    monkeypatch.setattr(ranks, "left_out", [patch_id])
    passed = []
    for case in patched_cases(patch_id):
        try:
            case()
        except (AssertionError, pytest.fail.Exception):
            ranks.ranks().close()  # A failure may have left the ranks out of step.
            return
        passed.append(case.__name__)
    pytest.fail(f"these pass without {patch_id}: {passed}")
