"""Under FSDP, Trainer refuses to resume on another number of ranks if it would lose its place in the data.

It skips as many steps of the new size as it took of the old one, and so leaves out or repeats samples.
"""

import math
from collections.abc import Sized
from pathlib import Path
from typing import Any

from quantshard.errors import UnsupportedSetupError
from quantshard.patching import Hook, Patch, Proceed, patcher


def _train(proceed: Proceed, self: Any, resume_from_checkpoint: str | None) -> object:
    if not (resume_from_checkpoint and self.is_fsdp_enabled) or self.args.ignore_data_skip:
        return proceed()
    folder = Path(resume_from_checkpoint)
    ranks = len(list(folder.glob("rng_state*.pth")))  # Each rank saves one.
    if ranks in (0, self.args.world_size):
        return proceed()

    def checked(get_loader: Proceed) -> Sized:
        from transformers.trainer_utils import has_length

        if has_length(loader := get_loader()):
            _check(self.args, folder, ranks, len(loader))
        return loader

    with patcher.wrapping(self, "get_train_dataloader", checked):
        return proceed()


def _check(args: Any, folder: Path, ranks: int, batches_per_epoch: int) -> None:
    """Compares the epoch that the checkpoint had reached with the one at which Trainer would go on."""
    from transformers import TrainerState

    state = TrainerState.load_from_json(str(folder / "trainer_state.json"))
    step_length = args.gradient_accumulation_steps / batches_per_epoch
    epochs, steps = divmod(state.global_step, math.ceil(batches_per_epoch / args.gradient_accumulation_steps))
    position = epochs + steps * step_length
    # An epoch's last batch is padded or dropped, which may move the place by less than a step in each epoch.
    if abs(position - state.epoch) / step_length > epochs + 0.999:
        raise UnsupportedSetupError(
            f"{folder} was saved on {ranks} ranks at epoch {state.epoch:.4g}, but on {args.world_size} Trainer would "
            f"go on from epoch {position:.4g}, and so skip or repeat data. Choose per_device_train_batch_size and "
            "gradient_accumulation_steps so that a step takes as many samples as before, or set ignore_data_skip=True."
        )


PATCH = Patch(
    module=__name__,
    symptom="Under FSDP, a run that resumes on another number of ranks skips or repeats data",
    links=("huggingface/transformers#22580",),
    proposed_to="transformers",
    hooks=(Hook("transformers.trainer:Trainer._inner_training_loop", _train),),
)
