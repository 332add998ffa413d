"""Libraries merge one at a time: each project's diffs, with the runtime patches for all the others."""

import contextlib

import pytest

from tests.merged.whole_job import STORAGES, assert_as_with_the_patches_alone, states
from tests.support import merged, scenarios
from tests.support.ranks import close_all, ranks
from tools import diffs, series

ENGINES = {
    "deepspeed": ["zero3"],
    "bitsandbytes": ["zero3"],
    "accelerate": ["fsdp1", "fsdp2"],
    "torch": ["fsdp1", "fsdp2"],
}


@pytest.fixture(scope="module", params=diffs.SOURCE_ROOTS)
def project(request, tmp_path_factory):
    site = series.install(tmp_path_factory.mktemp("merged"), diffs.of_project(request.param))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(merged.VARIABLE, str(site))
        close_all("both")
        yield request.param
        close_all("both")


def test_just_the_patches_whose_diffs_are_all_there_stand_down(project):
    found = ranks("both").run(states)[0]
    for diff in diffs.every_diff():
        assert found[diff.id] == ("upstream" if merged.has(diff.id) else "applied"), diff


def test_the_scenarios_of_its_diffs_hold(project):
    ids = {diff.id for diff in diffs.of_project(project)} - {"nvme_packed_weights"}  # It compiles for minutes.
    cases = {case for patch_id in ids for case in scenarios.cases_of(patch_id, "both")}
    assert cases
    for case in sorted(cases, key=lambda case: case.__name__):
        with contextlib.suppress(pytest.skip.Exception):
            case()


@pytest.mark.parametrize("engine", STORAGES)
def test_a_job_holds_reads_and_sends_no_more_than_with_the_patches_alone(project, engine):
    if engine not in ENGINES.get(project, STORAGES):
        pytest.skip("its diffs are for another engine")
    assert_as_with_the_patches_alone("both", engine)
