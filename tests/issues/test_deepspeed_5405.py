"""https://github.com/deepspeedai/DeepSpeed/issues/5405: ZeRO-3 does not resume on another number of ranks."""

import pytest

from tests.support import resizing
from tests.support.cases import cases
from tests.support.ranks import each_way, shows_fault


@cases("way", fast=[way for (way,) in each_way()])
def test_a_run_of_two_ranks_continues_on_one(way):
    resizing.require_resizing()
    first, ((straight, _), _) = resizing.run(2, way, kind="two_groups")
    before = resizing.contents(first)
    options = {"kind": "two_groups", "resume": f"{first}/checkpoint-2"}
    if shows_fault(way, "zero3_resume_any_ranks"):
        _, (error,) = resizing.run(1, way, "errors", **options)
        assert error.startswith("ZeRORuntimeException") and "DP world size of 2" in error
    else:
        _, ((resumed, _),) = resizing.run(1, way, **options)
        assert resumed == pytest.approx(straight, abs=1e-4)
    assert resizing.contents(first) == before
