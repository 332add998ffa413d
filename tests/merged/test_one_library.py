"""Libraries merge one at a time: each project's diffs, with the runtime patches for all the others."""

import contextlib
import functools

import pytest

from tests.support import fsdp, jobs, memory, merged, scenarios, traffic, zero3
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike, our_warnings
from tests.support.ranks import close_all, ranks
from tools import diffs, series

STORAGES = {"zero3": "uint8", "fsdp1": "bfloat16", "fsdp2": "uint8"}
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


def states():
    import quantshard

    return {name: entry.state for name, entry in quantshard.status().items()}


def test_just_the_patches_whose_diffs_are_all_there_stand_down(project):
    found = ranks("both").run(states)[0]
    for diff in diffs.every_diff():
        assert found[diff.id] == ("upstream" if merged.has(diff.id) else "applied"), diff


def test_no_patch_stands_down_for_a_name_that_has_changed():
    found = ranks("renamed").run(states)[0]
    assert {found[diff.id] for diff in diffs.every_diff()} == {"applied"}


def test_the_patches_that_others_need_stay_on_until_those_are_skipped():
    found = ranks("default").run(states)[0]
    assert (found["zero3_partition_on_load"], found["release_4bit_weights"]) == ("applied", "upstream")
    found = ranks("default").run(states, patches={"skip": ["shard_quantized_checkpoints"]})[0]
    assert found["zero3_partition_on_load"] == "upstream"


def test_the_scenarios_of_its_diffs_hold(project):
    ids = {diff.id for diff in diffs.of_project(project)} - {"nvme_packed_weights"}  # It compiles for minutes.
    cases = {case for patch_id in ids for case in scenarios.cases_of(patch_id, "both")}
    assert cases
    for case in sorted(cases, key=lambda case: case.__name__):
        with contextlib.suppress(pytest.skip.Exception):
            case()


def start(model, engine, settings):
    """The function that trains it."""
    if engine == "zero3":
        started = zero3.initialize(model, settings)
        return lambda steps: zero3.train(started, steps)
    prepared, optimizer = fsdp.prepare(settings, model)
    return lambda steps: jobs.train_plainly(prepared, steps, optimizer)


def job(path, engine):
    def load():
        return jobs.load(path, storage=STORAGES[engine])

    whole = load()
    size, bits = memory.model_bytes(whole), jobs.bits_of(whole)
    reference = jobs.train_plainly(jobs.add_lora(whole), 2)
    del whole
    configured = zero3.configured() if engine == "zero3" else contextlib.nullcontext(fsdp.accelerator(int(engine[-1])))
    with configured as settings, our_warnings() as warnings:
        is_identical = jobs.bits_of(load()) == bits
        before = memory.live_bytes()
        with memory.bytes_read(path) as read:
            model = load()
        loaded = memory.live_bytes() - before
        train = start(jobs.add_lora(model), engine, settings)
        losses = train(2)
        with traffic.Collectives() as seen:
            train(1)
    held = {"loaded": loaded, "trained": memory.live_bytes() - before}
    return {
        **{name: value / size for name, value in held.items()},
        "is_identical": is_identical,
        "losses": (losses, reference),
        "read": read.total,
        "collectives": seen.count,
        "warnings": warnings,
    }


@functools.cache
def with_the_patches_alone(engine, left_out):
    return ranks("patched").run(job, checkpoint("deep"), engine, patches={"skip": left_out})


def assert_as_with_the_patches_alone(way, engine):
    outcomes = ranks(way).run(job, checkpoint("deep"), engine)
    alone = with_the_patches_alone(engine, tuple(merged.keepers() if way == "both" else ()))
    assert_trains_alike(outcome["losses"] for outcome in outcomes)
    for outcome, expected in zip(outcomes, alone, strict=True):
        assert outcome["is_identical"] and not outcome["warnings"], outcome
        assert outcome["loaded"] < min(0.56, expected["loaded"] + 0.01), (outcome, expected)
        assert outcome["trained"] < min(0.62, expected["trained"] + 0.01), (outcome, expected)
        assert outcome["read"] < 1.05 * expected["read"], (outcome, expected)
        assert outcome["collectives"] <= expected["collectives"], (outcome, expected)


@pytest.mark.parametrize("engine", STORAGES)
def test_a_job_holds_reads_and_sends_no_more_than_with_the_patches_alone(project, engine):
    if engine not in ENGINES.get(project, STORAGES):
        pytest.skip("its diffs are for another engine")
    assert_as_with_the_patches_alone("both", engine)


@pytest.mark.parametrize("engine", STORAGES)
@pytest.mark.parametrize("way", ["renamed", "default"])
def test_nor_does_it_with_patches_on_top_of_their_own_diffs(way, engine):
    assert_as_with_the_patches_alone(way, engine)
