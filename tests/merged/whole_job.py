"""A job from the load to its third step, on merged libraries and with the runtime patches alone."""

import contextlib
import functools

from tests.support import fsdp, jobs, memory, merged, traffic, zero3
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike, our_warnings
from tests.support.ranks import ranks

STORAGES = {"zero3": "uint8", "fsdp1": "bfloat16", "fsdp2": "uint8"}


def states():
    import quantshard

    return {name: entry.state for name, entry in quantshard.status().items()}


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
