"""Trainer runs that write checkpoints and resume from them, for each engine and state dict type."""

import functools

import torch
from safetensors.torch import load_file

from tests.support import adapters, jobs, trainers
from tests.support.checkpoints import checkpoint
from tests.support.ranks import have, ranks, require, require_engine, require_modules_to_save, scratch

FULL, SHARDED = {"state_dict_type": "FULL_STATE_DICT"}, {"state_dict_type": "SHARDED_STATE_DICT"}
SETUPS = {
    "no_engine": (None, {}),
    "zero3": ("zero3", {}),
    "fsdp1_full": ("fsdp1", {**FULL, "use_orig_params": False}),
    "fsdp1_sharded": ("fsdp1", {**SHARDED, "use_orig_params": False}),
    "fsdp1_orig_params_full": ("fsdp1", {**FULL, "use_orig_params": True}),
    "fsdp1_orig_params_sharded": ("fsdp1", {**SHARDED, "use_orig_params": True}),
    "fsdp2_full": ("fsdp2", FULL),
    "fsdp2_sharded": ("fsdp2", SHARDED),
}


def train(path, folder, setup, kind, start=None, resume=None, **options):
    """The losses. A resumed run is built from another seed, so whatever the checkpoint fails to restore shows."""
    engine, fsdp_config = SETUPS[setup]
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "lr_scheduler_type": "linear", **options}
    seed = int(resume is not None)
    trainer = adapters.trainer(path, folder, engine, kind, start, seed, fsdp_config=fsdp_config, **options)
    trainer.train(resume_from_checkpoint=resume)
    trainers.assert_engine(trainer, engine)
    trainer.save_model(f"{folder}/final")
    torch.distributed.barrier()
    return trainers.losses(trainer)


def run(setup, kind, way="patched", world=2, **options):
    """The output folder and the losses."""
    require_setup(setup, kind)
    if setup == "no_engine" and jobs.DEVICE == "cpu" and have("transformers<5.27"):
        world = 1  # Under DDP, it cannot load an optimizer onto the CPU.
    folder = scratch()
    start = f"{saved_adapter(adapters.LOADED[kind])}/final" if kind in adapters.LOADED else None
    return folder, ranks(way, world).run(
        train, checkpoint("whole_blocks"), folder, setup, kind, start, seconds=90, **options
    )[0]


@functools.cache
def saved_adapter(kind):
    return run("no_engine", kind, "stock", max_steps=1)[0]


def adapter(folder):
    return {key: jobs.digest(value) for key, value in load_file(f"{folder}/adapter_model.safetensors").items()}


def require_setup(setup, kind):
    engine = SETUPS[setup][0]
    require("peft>=0.18")
    require_engine(engine)
    if engine in ("fsdp1", "fsdp2"):
        require("transformers>=5")
    if engine == "zero3" and kind in ("modules_to_save", *adapters.CLASSIFIERS):
        require_modules_to_save()


def require_resuming():
    require("torch>=2.6")  # Before that, transformers refuses to unpickle the scheduler.


def straight_and_resumed(setup, kind, written_by="patched", resumed_by="patched", **options):
    """The losses and the final adapter of a run of four steps, and of one that resumes it after two."""
    require_resuming()
    first, straight = run(setup, kind, written_by, **options)
    second, resumed = run(setup, kind, resumed_by, resume=f"{first}/checkpoint-2", **options)
    assert len(set(straight)) == 4
    return (straight, adapter(f"{first}/final")), (resumed, adapter(f"{second}/final"))
