"""ZeRO-3 checkpoints on another number of ranks: what comes back, where the data goes on, and what is refused."""

import functools
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import jobs, nvme, resizing, resuming, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import fresh_cpu_ranks, have, ranks, require, scratch

pytestmark = pytest.mark.slow

OPTIONS = {
    "lora": {},
    "two_groups": {"kind": "two_groups"},
    "added_tokens": {"kind": "added_tokens"},
    "subgroups": {"kind": "two_groups", "zero": {"sub_group_size": 300}},
    "offload": {"zero": {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}},
    "persistent": {"kind": "two_groups", "zero": {"stage3_param_persistence_threshold": 1000}},
    "fused": {"optim": "adamw_torch_fused"},
    "paged": {"kind": "two_groups", "optim": "paged_adamw_32bit"},
    "bf16": {"bf16": True},
    "stream": {"stream": True, "max_steps": 4},
}


@functools.cache
def straight(name="lora", world=2):
    """The output folder, the losses and rank 0's rows."""
    resizing.require_resizing()
    folder, results = resizing.run(world, **OPTIONS[name])
    return folder, *results[0]


def adapter(folder):
    return load_file(f"{folder}/final/adapter_model.safetensors")


@cases(
    "name,before,after",
    fast=[],
    slow=[("subgroups", 2, 3), ("offload", 3, 2), ("paged", 2, 3), ("added_tokens", 2, 3), ("persistent", 2, 3)],
    rest=[("two_groups", 1, 2), ("fused", 2, 1), ("bf16", 2, 3), ("stream", 2, 3)],
)
def test_the_run_goes_on_as_the_straight_one(name, before, after):
    if name == "paged":
        require("bitsandbytes>=0.50")  # Older ones have no optimizers for the CPU.
    first, losses, _ = straight(name, before)
    second, results = resizing.run(after, resume=f"{first}/checkpoint-2", **OPTIONS[name])
    assert results[0][0] == pytest.approx(losses, abs=2e-2 if name == "bf16" else 1e-4)
    torch.testing.assert_close(adapter(second), adapter(first), rtol=0, atol=2e-2 if name == "bf16" else 1e-4)


@pytest.mark.rest
def test_hpz_gathers_the_loaded_weights():
    resizing.require_resizing()
    path, first = checkpoint("whole_blocks"), scratch()
    options = {"temporary": [scratch()] * 4, "batch": 4, "zero": {"zero_hpz_partition_size": 2}}
    with fresh_cpu_ranks() as group:  # DeepSpeed never forgets its hpZ group.
        losses, _ = group.run(resizing.train, path, first, **options)[0]
    with fresh_cpu_ranks(world=4) as group:
        resumed, _ = group.run(resizing.train, path, scratch(), resume=f"{first}/checkpoint-2", **options)[0]
    assert resumed == pytest.approx(losses, abs=1e-4)


def test_a_checkpoint_from_after_the_change_resumes_as_usual():
    first, losses, _ = straight()
    second, ((resumed, _),) = resizing.run(1, resume=f"{first}/checkpoint-2")
    _, ((again, _),) = resizing.run(1, resume=f"{second}/checkpoint-4")
    assert again == resumed == pytest.approx(losses, abs=1e-4)


def test_accumulation_can_keep_the_batch_of_a_run_that_counts_epochs():
    resizing.require_resizing()
    epochs = {"max_steps": -1, "num_train_epochs": 1}
    first, ((losses, _), _) = resizing.run(2, **epochs)
    epochs["resume"] = f"{first}/checkpoint-2"
    _, results = resizing.run(1, per_device_train_batch_size=3, gradient_accumulation_steps=2, **epochs)
    assert results[0][0] == pytest.approx(losses, abs=1e-4)
    _, errors = resizing.run(3, call="errors", batch=9, **epochs)
    assert all(error.startswith("UnsupportedSetupError") and "takes 6 again" in error for error in errors)


@cases("name", fast=[], slow=["lora"], rest=["stream"])
def test_another_batch_size_goes_on_with_the_next_row_also_in_later_resumes(name):
    first, *_ = straight(name)
    options = {**OPTIONS[name], "batch": 3, "max_steps": 6}
    if not have("transformers>=5"):
        _, (error,) = resizing.run(1, call="errors", resume=f"{first}/checkpoint-2", **options)
        assert "skip or repeat data" in error
        return
    order = straight(name, 1)[2]
    second, ((losses, rows),) = resizing.run(1, resume=f"{first}/checkpoint-2", **options)
    assert rows == order[12:24]
    _, ((again, rows),) = resizing.run(1, resume=f"{second}/checkpoint-4", **options)
    assert rows == order[18:24] and again == losses


def test_smaller_steps_reach_max_steps_from_a_later_epoch():
    require("transformers>=5")
    first, *_ = straight()
    _, ((losses, rows),) = resizing.run(1, resume=f"{first}/checkpoint-4", batch=3)
    assert len(losses) == 6 and rows == straight("lora", 1)[2][24:30]


def test_the_best_model_may_be_from_before_the_change():
    resizing.require_resizing()
    # The highest loss counts as best, so that the best is the first.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    best |= {"eval_strategy": "steps", "eval_steps": 2}
    first, _ = resizing.run(2, **best)
    second, _ = resizing.run(3, resume=f"{first}/checkpoint-4", **best)
    assert resuming.adapter(f"{second}/final") == resuming.adapter(f"{first}/checkpoint-2")
    assert resuming.adapter(f"{second}/final") != resuming.adapter(f"{second}/checkpoint-6")


def test_hosts_with_their_own_temporary_folders_each_convert():
    first, losses, _ = straight()
    # A path through /proc/self is another folder in each process, as /tmp is on each host.
    hosts = [scratch(), scratch(), scratch()]
    usual = ranks(world=3).run(change_folder, hosts)
    try:
        _, results = resizing.run(3, resume=f"{first}/checkpoint-2", temporary=["/proc/self/cwd"] * 3)
    finally:
        ranks(world=3).run(change_folder, usual)
    assert results[0][0] == pytest.approx(losses, abs=1e-4)
    assert not [file for host in hosts for file in Path(host).glob("quantshard-*")]


def change_folder(folders):
    earlier = os.getcwd()
    os.chdir(folders[torch.distributed.get_rank()])
    return earlier


@cases(
    "saved,resumed,cause",
    fast=[],
    slow=[
        ({"optim": "adamw_8bit", "kind": "wide"}, {}, "has 8 bits"),
        ({}, {"kind": "two_groups"}, "is not trained in it"),
    ],
    rest=[({"optim": "adagrad"}, {}, "only Adam's")],
)
def test_what_cannot_be_converted_is_refused_on_every_rank(saved, resumed, cause):
    resizing.require_resizing()
    require("bitsandbytes>=0.50")
    first, _ = resizing.run(2, max_steps=2, **saved)
    _, errors = resizing.run(3, call="errors", resume=f"{first}/checkpoint-2", **{**saved, **resumed})
    assert all(error.startswith("UnsupportedSetupError") and cause in error for error in errors), errors


@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_damaged_checkpoint_stops_every_rank(damage):
    first, losses, _ = straight()
    copy = shutil.copytree(f"{first}/checkpoint-2", f"{scratch()}/checkpoint-2")
    (file,) = Path(copy).glob("global_step2/*rank_1_*optim_states.pt")
    file.unlink() if damage == "missing" else file.write_bytes(file.read_bytes()[:1000])
    _, errors = resizing.run(3, call="errors", resume=copy)
    if damage == "missing":
        assert all("does not find zero_pp_rank_1" in error for error in errors), errors
    else:
        assert all(error.startswith("RankError: rank 0 failed to resume") for error in errors[1:]), errors
    assert resizing.run(3, resume=f"{first}/checkpoint-2")[1][0][0] == pytest.approx(losses, abs=1e-4)


def engine_run(path, folder, resumes):
    """Saves or loads all of an engine, and returns what follows."""
    with zero3.configured(dtype="float32") as settings:
        model = jobs.add_lora(jobs.load(path, dtype="float32", storage="uint8"), "float32")
        model.register_buffer("counter", torch.zeros(1))
        model.register_parameter("tiny", torch.nn.Parameter(torch.ones(1)))  # It does not reach the last rank.
        model.base_model.register_parameter("after", torch.nn.Parameter(torch.arange(5.0) + resumes))
        engine = zero3.initialize(model, settings, torch.optim.AdamW)
    if resumes:
        file, client_state = engine.load_checkpoint(folder)
        assert Path(file).is_file() and client_state["note"] == 7
    else:
        with jobs.gathered([head := model.get_output_embeddings().weight]):
            head.data.mul_(2)
            head.partition(has_been_updated=True)
        model.counter += 3
        engine.optimizer.loss_scaler.cur_scale = 4.0
        zero3.train(engine)
        engine.save_checkpoint(folder, client_state={"note": 7})
    state = jobs.bits_of(model), engine.optimizer.loss_scale, engine.global_steps
    return state, zero3.train(engine, 3)


def test_an_engines_own_checkpoint_brings_back_frozen_weights_buffers_and_the_loss_scale():
    resizing.require_resizing()
    path, folder = checkpoint("whole_blocks"), scratch()
    saved, continued = ranks(world=3).run(engine_run, path, folder, False)[0]
    for loaded, resumed in (ranks(world=world).run(engine_run, path, folder, True)[-1] for world in (1, 2)):
        assert loaded == saved and resumed == pytest.approx(continued, abs=1e-4)


@pytest.mark.rest
@pytest.mark.parametrize("offloaded", ["saved", "resumed"])
def test_an_optimizer_on_nvme_is_refused(offloaded):
    nvme.require()
    on_nvme = {"zero": {"offload_optimizer": {"device": "nvme", "nvme_path": scratch()}}, "seconds": 600}
    first = resizing.run(2, max_steps=2, **on_nvme)[0] if offloaded == "saved" else straight()[0]
    options = on_nvme if offloaded == "resumed" else {}
    _, errors = resizing.run(3, call="errors", resume=f"{first}/checkpoint-2", **options)
    assert all(error.startswith("UnsupportedSetupError") and "NVMe" in error for error in errors), errors


def test_an_older_deepspeed_refuses_on_every_rank():
    require("deepspeed<0.18.4")
    folder = scratch()
    ranks().run(save_or_load, checkpoint("whole_blocks"), folder, "save_checkpoint")
    errors = ranks(world=3).errors(save_or_load, checkpoint("whole_blocks"), folder, "load_checkpoint")
    assert all("needs deepspeed>=0.18.4" in error for error in errors)


def save_or_load(path, folder, method):
    with zero3.configured() as settings:
        engine = zero3.initialize(jobs.add_lora(jobs.load(path)), settings, torch.optim.AdamW)
    zero3.train(engine, 1)
    getattr(engine, method)(folder)
