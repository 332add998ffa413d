"""ZeRO-3 neither shards, saves nor loads a quantized weight's scales. No public report; see the drafts."""

import pytest
import torch
from parameterized import parameterized

from tests.support import jobs, memory, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require_8bit, scratch, shows_fault

pytest.importorskip("deepspeed")


def held_by_engine(path):
    size = memory.model_bytes(jobs.load(path))
    before = memory.live_bytes()
    model = jobs.add_lora(jobs.load(path), r=1)  # Loaded unsharded, so that only the engine is under test.
    engine = zero3.initialize(model, zero3.config())
    with torch.no_grad():
        jobs.loss_of(engine)
    return (memory.live_bytes() - before) / size


@parameterized.expand(each_way())
def test_scales_are_sharded(way):
    # Scales are a ninth of the model, so keeping them unsharded adds an eighteenth on two ranks.
    for held in ranks(way).run(held_by_engine, checkpoint("deep")):
        assert held > 0.555 if shows_fault(way, "zero3_shard_scales") else held < 0.54, held


def save_16bit(path, folder, **settings):
    expected = jobs.bits_of(jobs.add_lora(jobs.load(path, **settings)))
    with zero3.configured() as config:
        zero3.initialize(jobs.add_lora(jobs.load(path, **settings)), config).save_16bit_model(folder)
    return expected


@parameterized.expand(each_way((4, False), (4, True), (8, False)))
def test_save_16bit_model_has_the_scales(way, bits, double):
    require_8bit(bits)
    folder = scratch()
    expected = ranks(way).run(save_16bit, checkpoint(), folder, bits=bits, double=double)[0]
    saved = {key: jobs.digest(value) for key, value in torch.load(f"{folder}/pytorch_model.bin").items()}
    if shows_fault(way, "checkpoint_scales"):
        assert not any(key.endswith(("absmax", "SCB")) for key in saved)
    else:
        assert saved == expected


def resume_into_another_model(path, other, folder, **settings):
    with zero3.configured() as config:
        first = zero3.initialize(jobs.add_lora(jobs.load(path, **settings)), config, torch.optim.AdamW)
        zero3.train(first, 1)
        first.save_checkpoint(folder)
        second = zero3.initialize(jobs.add_lora(jobs.load(other, **settings)), config, torch.optim.AdamW)
        second.load_checkpoint(folder)
        return zero3.train(first), zero3.train(second)


@cases("way, bits, double", fast=each_way((4, True)), rest=each_way((4, False), (8, False)))
def test_the_engine_loads_its_own_checkpoint(way, bits, double):
    require_8bit(bits)
    arguments = resume_into_another_model, checkpoint(), checkpoint("reseeded"), scratch()
    if shows_fault(way, "checkpoint_scales"):
        if bits == 8:
            pytest.skip("8-bit fails in a different way on each release")
        for error in ranks(way).errors(*arguments, double=double):
            assert "Unexpected key(s)" in error
            assert "absmax" in error
    else:
        for continued, resumed in ranks(way).run(*arguments, bits=bits, double=double):
            assert resumed == continued
