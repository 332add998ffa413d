"""A save that fails at any point leaves the earlier one intact, and one that succeeds leaves nothing of it."""

import contextlib
import itertools
import os
import stat
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import ProjectConfiguration

from tests.support import fsdp, jobs, trainers, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.failures import contents, fail_to, failing_at
from tests.support.ranks import fresh_cpu_ranks, ranks, require, require_engine, scratch


def changed(model):
    with torch.no_grad():
        for parameter in jobs.trainable(model):
            getattr(parameter, "ds_tensor", parameter).add_(1)
    return model


def seen_by_all(folder):
    dist.barrier()
    found = contents(folder)
    dist.barrier()
    return found


def fail_at_each_point(save, folder, failing_rank=0, how=OSError):
    """Makes `save` fail at each of its writes and renames in turn, until it succeeds. Returns their number."""
    before = seen_by_all(folder)
    for point in itertools.count():
        try:
            with failing_at(point, folder, how) if dist.get_rank() == failing_rank else contextlib.nullcontext():
                save()
            break
        except (Exception, KeyboardInterrupt) as error:
            assert "the disk has failed" in str(error)
        assert seen_by_all(folder) == before, point
    after = seen_by_all(folder)
    assert after != before and not any("unfinished" in name for name in after)
    return point


def save_again_in_shards(path, folder, first, second, how):
    """Saves over an earlier save, with another shard size and a changed config."""
    model = jobs.load(path, bits=None)
    model.save_pretrained(folder, max_shard_size=first)
    Path(folder, "notes.txt").write_text("mine")
    Path(folder, "config.json").chmod(0o600)
    changed(model).config.rms_norm_eps = 0.5
    points = fail_at_each_point(lambda: model.save_pretrained(folder, max_shard_size=second), folder, how=how)
    model.save_pretrained(fresh := f"{folder}-fresh", max_shard_size=second)
    assert contents(folder) == contents(fresh) | {"notes.txt": b"mine"}
    assert stat.S_IMODE(Path(folder, "config.json").stat().st_mode) == 0o600
    return points


@pytest.mark.parametrize(
    ("first", "second", "how"),
    [("80KB", "80KB", OSError), ("1GB", "80KB", KeyboardInterrupt), ("60KB", "1GB", OSError)],
)
def test_a_model_in_any_number_of_shards(first, second, how):
    assert ranks(world=1).run(save_again_in_shards, checkpoint(), scratch(), first, second, how)[0] > 6


def save_until_killed(path, folder, point):
    model = changed(jobs.load(path, bits=None))
    with failing_at(point, folder, None):
        model.save_pretrained(folder, max_shard_size="80KB")


def save_and_fail(path, folder):
    with failing_at(0, f"{folder}/.unfinished-save-0/new"), pytest.raises(OSError):
        jobs.load(path, bits=None).save_pretrained(folder)


@pytest.mark.parametrize(("point", "opens"), [(1, True), (9, False)])
def test_a_killed_save_is_never_a_mixture_and_the_next_one_undoes_it(point, opens):
    jobs.load(checkpoint(), bits=None).save_pretrained(folder := scratch(), max_shard_size="80KB")
    before = contents(folder)
    with fresh_cpu_ranks(world=1) as group, pytest.raises(pytest.fail.Exception, match="died"):
        group.run(save_until_killed, checkpoint(), folder, point)
    left = contents(folder)
    assert before.items() <= left.items() if opens else "config.json" not in left
    assert set(before.values()) <= set(left.values())
    ranks(world=1).run(save_and_fail, checkpoint(), folder)
    assert contents(folder) == before


def save_a_sharded_base_again(paths, folder):
    with zero3.configured():
        model, other = map(jobs.load, paths)
        assert hasattr(model.lm_head.weight, "ds_id")
        model.save_pretrained(folder, max_shard_size="30KB")
        return fail_at_each_point(lambda: other.save_pretrained(folder, max_shard_size="40KB"), folder)


def test_a_sharded_base():
    require("deepspeed")
    assert min(ranks().run(save_a_sharded_base_again, [checkpoint(), checkpoint("reseeded")], scratch())) > 6


def save_with_trainer_again(path, folder):
    trainer = trainers.trainer(jobs.add_lora(jobs.load(path)), trainers.arguments(None, folder))
    setattr(trainer, "processing_class" if hasattr(trainer, "processing_class") else "tokenizer", trainers.tokenizer())
    trainer.save_model()
    with Path(folder, "README.md").open("a") as card:
        card.write("\nMy own words\n")
    changed(trainer.model)
    points = fail_at_each_point(trainer.save_model, folder)
    assert "My own words" in Path(folder, "README.md").read_text()
    return points


def test_trainers_adapter_with_its_tokenizer_and_model_card():
    assert ranks(world=1).run(save_with_trainer_again, checkpoint(), scratch())[0] > 10


def checkpoint_saver(path, folder, engine, way):
    """A function that trains a step and saves over the same checkpoint."""
    if way == "trainer":

        def train():
            AcceleratorState._reset_state(reset_partial_state=True)
            args = trainers.arguments(engine, folder, max_steps=1, save_strategy="steps", save_steps=1, bf16=False)
            model = jobs.add_lora(jobs.load(path, dtype="float32", storage="uint8"), "float32")
            (trainer := trainers.trainer(changed(model) if os.listdir(folder) else model, args)).train()
            trainers.assert_engine(trainer, engine)

        return train
    if engine == "zero3":
        with zero3.configured() as config:
            taken = zero3.initialize(jobs.add_lora(jobs.load(path)), config)
        save = taken.save_16bit_model if way == "model" else lambda at: taken.save_checkpoint(at, tag="last")
        return lambda: (zero3.train(taken, 1), save(folder))
    accelerator = fsdp.accelerator(int(engine[-1]), state_dict_type="SHARDED_STATE_DICT")
    model, optimizer = fsdp.prepare(accelerator, jobs.add_lora(jobs.load(path)), torch.optim.AdamW)
    return lambda: (jobs.train_plainly(model, 1, optimizer, accelerator.backward), accelerator.save_state(folder))


def overwrite_a_checkpoint(path, folder, engine, way):
    """The last rank that writes fails when all files are written, and some have been replaced."""
    save = checkpoint_saver(path, folder, engine, way)
    save()
    before, rank = seen_by_all(folder), 0 if way == "model" else 1
    moves = f"{folder}/{'checkpoint-1/' if way == 'trainer' else ''}.unfinished-save-{rank}/new"
    with failing_at(0, moves, only="os.rename"), contextlib.suppress(Exception):
        save()
    assert seen_by_all(folder) == before
    save()
    after = seen_by_all(folder)
    assert after.keys() == before.keys() and after != before


@cases(
    "engine, way",
    fast=[("zero3", "state"), ("fsdp2", "state"), ("fsdp1", "trainer")],
    slow=[("zero3", "model"), ("zero3", "trainer")],
)
def test_a_checkpoint_of_the_same_name(engine, way):
    require_engine(engine)
    require("transformers>=5")
    ranks().run(overwrite_a_checkpoint, checkpoint(), scratch(), engine, way)


def keep_one_state(folder):
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    accelerator = Accelerator(cpu=jobs.DEVICE == "cpu", project_config=project)
    accelerator.prepare(torch.nn.Linear(2, 2))
    accelerator.save_state()
    before = contents(folder)
    fail_to(accelerator.save_state, at_bytes=10)
    assert before.items() <= contents(folder).items()
    assert Path(accelerator.save_state()) == Path(folder, "checkpoints/checkpoint_1")
    return os.listdir(f"{folder}/checkpoints")


def test_accelerates_only_checkpoint_is_deleted_after_the_next_is_written():
    assert ranks(world=1).run(keep_one_state, scratch()) == [["checkpoint_1"]]


def resume_after_a_failed_checkpoint(path, folder):
    def trainer():
        args = trainers.arguments(None, folder, max_steps=2, save_strategy="steps", save_steps=1)
        return trainers.trainer(jobs.add_lora(jobs.load(path)), args)

    with failing_at(1, f"{folder}/checkpoint-2"), pytest.raises(OSError):
        trainer().train()
    assert os.listdir(f"{folder}/checkpoint-2")
    return trainer().train(resume_from_checkpoint=True).global_step


def test_trainer_resumes_from_the_last_complete_checkpoint():
    require("torch>=2.6")
    assert ranks(world=1).run(resume_after_a_failed_checkpoint, checkpoint(), scratch()) == [2]


def save_in_both_kinds_of_file(path, folder, is_changed):
    model = jobs.add_lora(jobs.load(path))
    model.save_pretrained(folder)
    (changed(model) if is_changed else model).save_pretrained(folder, safe_serialization=False)
    return sorted(name for name in os.listdir(folder) if name.startswith("adapter_model"))


@pytest.mark.parametrize("is_changed", [False, True])
def test_earlier_safetensors_stay_beside_a_bin_only_if_they_have_its_values(is_changed):
    expected = ["adapter_model.bin", *([] if is_changed else ["adapter_model.safetensors"])]
    assert ranks(world=1).run(save_in_both_kinds_of_file, checkpoint(), scratch(), is_changed) == [expected]
