"""Each patch's regression test fails when only that patch is skipped."""

import ast
import importlib
import re

import pytest

from quantshard import catalogue
from tests.support import ranks


def patched_cases(patch_id):
    for path in sorted(ranks.ROOT.glob("tests/issues/test_*.py")):
        source, module = path.read_text(), importlib.import_module(f"tests.issues.{path.stem}")
        for test in ast.parse(source).body:
            if f'shows_fault(way, "{patch_id}")' in ast.get_source_segment(source, test):
                # `parameterized` has made one function of each case.
                yield from (
                    case for name, case in vars(module).items() if re.fullmatch(rf"{test.name}_\d+_patched", name)
                )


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
