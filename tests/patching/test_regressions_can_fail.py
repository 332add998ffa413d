"""With only one patch skipped, that patch's regression test shows the patch's own symptom.

Each test in `tests/issues` asserts the symptom where `shows_fault` is true, and the cure elsewhere. Here it runs with
every other patch on, and must pass on its symptom branch. So a hang, a dead rank or an unrelated error fails.
"""

import pytest

from quantshard.patching import registry
from tests.support import ranks, scenarios


@pytest.mark.slow
@pytest.mark.parametrize("patch_id", registry.all_patches())
def test_the_symptom_returns_without_its_patch(patch_id, monkeypatch):
    if not ranks.needed(patch_id):
        pytest.skip("these releases do not have the fault")
    monkeypatch.setattr(ranks, "left_out", [patch_id])
    monkeypatch.setattr(ranks, "expected_faults", expected_faults := set())
    skips = []
    for case in scenarios.cases_of(patch_id, "patched"):
        expected_faults.clear()
        try:
            case()
        except pytest.skip.Exception as skip:
            skips.append(skip.msg)
            continue
        except BaseException:
            ranks.close_all("patched")  # The failure may have left the ranks out of step.
            raise
        if patch_id in expected_faults:
            return
    assert skips, f"no test in tests/issues asserts the symptom of {patch_id}"
    pytest.skip(skips[0])
