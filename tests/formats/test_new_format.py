"""A new format is one module and one line in a list. It then loads, trains and saves under every engine."""

import contextlib

import pytest
import torch

from tests.support import fsdp, jobs, memory, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike
from tests.support.ranks import ranks, require


@contextlib.contextmanager
def listed(new_format):
    from quantshard.formats import FORMATS

    FORMATS.append(new_format)
    try:
        yield
    finally:
        FORMATS.remove(new_format)


def train(path, engine):
    from tests.support import toy

    def build():
        return jobs.add_lora(jobs.load(path, bits=None, quantization_config=toy.ToyConfig()), r=1)

    reference = zero3.cast_as_configured(build()) if engine == "zero3" else build()
    size, bits, expected = memory.model_bytes(reference), jobs.bits_of(reference), jobs.train_plainly(reference)
    before = memory.live_bytes()
    accelerator = None if engine == "zero3" else fsdp.accelerator(int(engine[-1]))
    with listed(toy.Toy()), contextlib.nullcontext() if accelerator else zero3.configured() as config:
        model = build()
        held = [(memory.live_bytes() - before) / size]
        model, optimizer = fsdp.prepare(accelerator, model) if accelerator else (zero3.initialize(model, config), None)
        torch.distributed.barrier()  # gloo lets go of the last collective's buffer a moment after it ends.
        held.append((memory.live_bytes() - before) / size)
        saved = accelerator.get_state_dict(model) if accelerator else model._zero3_consolidated_16bit_state_dict()
        if torch.distributed.get_rank() == 0:
            assert {key: jobs.digest(value) for key, value in saved.items()} == bits
        losses = jobs.train_plainly(model, 2, optimizer) if accelerator else zero3.train(model)
    return held, (losses, expected)


@cases("engine, skip", fast=[("zero3", [])], slow=[("fsdp1", []), ("fsdp2", []), ("zero3", ["read_own_share"])])
def test_a_toy_format_is_sharded_trained_and_saved(engine, skip):
    require("deepspeed", "transformers>=5")
    outcomes = ranks(world=3).run(train, checkpoint("wide"), engine, patches={"skip": skip})
    assert_trains_alike(losses for _, losses in outcomes)
    for held, _ in outcomes:
        assert held == pytest.approx([1 / 3] * 2, abs=0.03)
