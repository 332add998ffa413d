"""Each patch's regression test fails when only that patch is skipped."""

import pytest

from quantshard.patching import registry
from tests.support import ranks, scenarios


@pytest.mark.slow
@pytest.mark.parametrize("patch_id", registry.all_patches())
def test_a_regression_test_fails_without_its_patch(patch_id, monkeypatch):
    if not ranks.needed(patch_id):
        pytest.skip("these releases do not have the fault")
    monkeypatch.setattr(ranks, "left_out", [patch_id])
    passed = []
    for case in scenarios.cases_of(patch_id, "patched"):
        try:
            case()
        except (AssertionError, pytest.fail.Exception):
            ranks.ranks().close()  # A failure may have left the ranks out of step.
            return
        passed.append(case.__name__)
    pytest.fail(f"these pass without {patch_id}: {passed}")
