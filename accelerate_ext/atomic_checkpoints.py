"""A save by Trainer, accelerate or DeepSpeed replaces an earlier one only once every rank has written its files."""

import os
import shutil
from pathlib import Path
from typing import Any

from quantshard.patching import Hook, Patch, Proceed, patcher
from quantshard.saving.staging import Folder, staged

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_TRAINERS_WRITERS = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")


def _writes_in_background(*models: object) -> bool:
    """Whether any of these is a DeepSpeed engine that keeps writing after its save call has returned."""
    writers = [vars(model)["checkpoint_engine"] for model in models if "checkpoint_engine" in vars(model)]
    return any(type(each).__name__ not in ("TorchCheckpointEngine", "FastCheckpointEngine") for each in writers)


def _trainer_save(proceed: Proceed, self: Any, output_dir: str | None) -> None:
    """Stages all of `Trainer._save`, so that the model, tokenizer and arguments are replaced together."""
    if not self.args.should_save or getattr(self, "is_distributed_loading_by_transformers", False):
        return proceed()
    with staged(self.args.output_dir if output_dir is None else output_dir) as folder:
        proceed(output_dir=folder)


def _trainer_checkpoint(proceed: Proceed, self: Any, trial: object) -> None:
    """Stages a Trainer checkpoint, which may exist already if the run restarted or resumed from an earlier step."""
    if _writes_in_background(self.model_wrapped) or getattr(self, "is_distributed_loading_by_transformers", False):
        return proceed()
    checkpoint = os.path.join(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")

    def redirect(write: Proceed, path: str, *args: object, **kwargs: object) -> object:
        return write(path.replace(checkpoint, folder, 1), *args, **kwargs)

    with (
        patcher.postponing(self, "_push_from_checkpoint"),
        staged(checkpoint, on_all_ranks=True) as folder,
        patcher.wrapping_each((self, name, redirect) for name in _TRAINERS_WRITERS),
        patcher.wrapping(self.state, "save_to_json", redirect),
    ):
        proceed()


def _last_checkpoint(proceed: Proceed, folder: Folder) -> object:
    """Finds the newest complete checkpoint. A failed one lacks `trainer_state.json`, which Trainer writes last."""
    names = [file.parent.name for file in Path(folder).glob("checkpoint-*/trainer_state.json")]
    steps = {int(step): name for name in names if (step := name.removeprefix("checkpoint-")).isdecimal()}
    return os.path.join(folder, steps[max(steps)]) if steps else proceed()


def _save_state(proceed: Proceed, self: Any, output_dir: Folder | None) -> object:
    project = self.project_configuration
    if _writes_in_background(*self._models):
        return proceed()
    if project.automatic_checkpoint_naming:
        return _replace_the_only_state(proceed, self) if project.total_limit == 1 else proceed()
    if output_dir is None:
        return proceed()
    # Without an engine, a script may call it on one rank.
    with staged(output_dir, on_all_ranks=self.distributed_type in ("DEEPSPEED", "FSDP")) as folder:
        location = proceed(output_dir=folder)
    return type(location)(output_dir)


def _replace_the_only_state(proceed: Proceed, accelerator: Any) -> object:
    """With `total_limit=1`, deletes the old state after the new one is written. accelerate would delete it first."""
    folder = Path(accelerator.project_dir, "checkpoints", f"checkpoint_{accelerator.save_iteration}")
    with patcher.overriding(accelerator.project_configuration, automatic_checkpoint_naming=False):
        location = _save_state(proceed, accelerator, str(folder))
    accelerator.wait_for_everyone()
    for earlier in set(folder.parent.iterdir()) - {folder} if accelerator.is_main_process else ():
        shutil.rmtree(earlier)
    return location


def _accelerate_save_model(proceed: Proceed, save_directory: Folder) -> None:
    with staged(save_directory) as folder:
        proceed(save_directory=folder)


def _engine_checkpoint(proceed: Proceed, self: Any, save_dir: Folder, tag: object) -> object:
    if not save_dir or _writes_in_background(self):
        return proceed()
    earlier = os.path.join(save_dir, f"global_step{self.global_steps}" if tag is None else str(tag))
    with staged(save_dir, on_all_ranks=True, earlier=earlier) as folder:
        return proceed(save_dir=folder)


def _engine_model(proceed: Proceed, self: Any, save_dir: Folder) -> object:
    if self.global_rank != 0 or _writes_in_background(self):
        return proceed()
    with staged(save_dir) as folder:
        return proceed(save_dir=folder)


PATCH = Patch(
    module=__name__,
    symptom="A checkpoint that fails destroys the earlier one of the same name",
    needs=("transformers",),
    uses=tuple(
        f"transformers.trainer:Trainer.{name}"
        for name in ("_get_output_dir", "_push_from_checkpoint", "_save_optimizer_and_scheduler", "_save_rng_state")
    ),
    proposed_to="accelerate",
    hooks=(
        Hook("transformers.trainer:Trainer._save", _trainer_save),
        Hook("transformers.trainer:Trainer._save_checkpoint", _trainer_checkpoint),
        Hook("transformers.trainer_utils:get_last_checkpoint", _last_checkpoint),
        Hook("transformers.trainer:get_last_checkpoint", _last_checkpoint),
        Hook("accelerate.accelerator:Accelerator.save_state", _save_state),
        Hook("accelerate.accelerator:Accelerator.save_model", _accelerate_save_model),
        Hook(f"{_ENGINE}.save_checkpoint", _engine_checkpoint, beside="keep_packed_bytes"),
        Hook(f"{_ENGINE}.save_16bit_model", _engine_model, beside="keep_packed_bytes"),
    ),
)
