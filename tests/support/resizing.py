"""Trainer runs on any number of ranks. All rows differ, so a wrong place in the data shows in the losses."""

import os
import tempfile
from pathlib import Path

import torch

from tests.support import adapters, jobs, resuming, trainers
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ranks, require, scratch

BATCH = 6
ROWS = [{key: value[0].tolist() for key, value in jobs.batch(seed, length=8).items()} for seed in range(4 * BATCH)]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def build(path, kind, seed):
    if kind == "wide":  # Each rank's share is large enough for 8-bit state.
        return jobs.add_lora(adapters.base(path, kind), "float32", r=64, task_type="CAUSAL_LM")
    if kind != "two_groups":
        return adapters.build(path, kind, seed=seed)
    model = adapters.build(path, "lora", seed=seed)
    for name, parameter in model.named_parameters():  # Trainer gives norms a group without weight decay.
        parameter.requires_grad |= "norm" in name
    return model


def train(path, folder, temporary, kind="lora", resume=None, batch=BATCH, stream=False, engine="zero3", **options):
    """The losses, and the numbers of the rows that this rank trained on. `temporary` has a folder for each rank."""
    options = {
        "max_steps": 6,
        "save_strategy": "steps",
        "save_steps": 2,
        "lr_scheduler_type": "linear",
        "weight_decay": 1.0,
        "bf16": False,
        "per_device_train_batch_size": batch // torch.distributed.get_world_size(),
        **options,
    }
    args = trainers.arguments(engine, folder, **options)
    trainer = trainers.trainer(build(path, kind, seed=int(resume is not None)), args, ROWS)
    trainer.train_dataset = Stream() if stream else ROWS
    seen, step = [], trainer.training_step

    def training_step(model, inputs, *others):
        seen.extend(ROWS.index({"input_ids": row, "labels": row}) for row in inputs["input_ids"].tolist())
        return step(model, inputs, *others)

    trainer.training_step = training_step
    usual, tempfile.tempdir = tempfile.tempdir, temporary[torch.distributed.get_rank()]
    try:
        trainer.train(resume_from_checkpoint=resume)
    finally:
        tempfile.tempdir = usual
    trainers.assert_engine(trainer, engine)
    trainer.save_model(f"{folder}/final")
    torch.distributed.barrier()
    return trainers.losses(trainer), seen


def require_resizing():
    require("deepspeed>=0.18.4", "peft>=0.18")
    resuming.require_resuming()


def run(world, way="patched", call="run", temporary=None, seconds=90, **options):
    """The output folder, and each rank's result of `train`, or with `call="errors"` its error."""
    folder, temporary = scratch(), temporary or [scratch()] * world
    send = getattr(ranks(way, world), call)
    results = send(train, checkpoint("whole_blocks"), folder, temporary, seconds=seconds, **options)
    assert not [file for each in temporary for file in Path(each).glob("quantshard-*")]
    return folder, results


def contents(folder):
    """Every name below the folder, with its time of change and its bytes."""
    paths = Path(folder).rglob("*")
    return {path: (os.stat(path).st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}
