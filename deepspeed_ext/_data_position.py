"""Trainer continues with the first sample that it has not trained on, although a step now takes another number.

By itself it skips as many steps of the new size as it took of the old one, and so leaves out or repeats data.
"""

import functools
import math
from typing import Any

from deepspeed_ext._zero3_files import Summary
from quantshard.errors import UnsupportedSetupError
from quantshard.patching import Proceed, patcher


def train_from(saved: Summary, trainer: Any, train: Proceed) -> object:
    """Calls `train`, which resumes the `saved` run. On other ranks, each takes the batch size of the arguments.

    transformers 4 would take the one in the checkpoint's state, and would also write it into later checkpoints.
    """
    if saved.ranks == trainer.args.world_size or trainer.args.auto_find_batch_size:
        return _train_from_next_sample(saved, trainer, train)
    size = trainer._train_batch_size = trainer.args.train_batch_size

    def record_size(begin: Proceed, *arguments: object) -> object:
        trainer.state.train_batch_size = size
        return begin(*arguments)

    with patcher.wrapping(trainer.callback_handler, "on_train_begin", record_size):
        return _train_from_next_sample(saved, trainer, functools.partial(train, batch_size=size))


def _train_from_next_sample(saved: Summary, trainer: Any, train: Proceed) -> object:
    args = trainer.args
    batch = trainer._train_batch_size * args.gradient_accumulation_steps * args.world_size
    if hasattr(trainer, "get_total_train_batch_size"):  # It knows of sequence parallelism.
        batch = trainer.get_total_train_batch_size(args)
    changes_now = saved.ranks != args.world_size and saved.batch != batch
    changed_earlier = saved.samples != saved.steps * saved.batch
    can_move = hasattr(trainer, "_init_training_state")
    if changes_now and (args.max_steps <= 0 or not (can_move or args.ignore_data_skip)):
        raise UnsupportedSetupError(_refusal(saved, args, batch))
    if not (changes_now or changed_earlier) or not can_move or args.ignore_data_skip or args.max_steps <= 0:
        return train()

    is_stream, steps_done = not hasattr(trainer.train_dataset, "__len__"), saved.samples // batch

    def with_enough_data(values: Proceed, *arguments: object, **options: object) -> tuple[object, ...]:
        """Lengthens Trainer's loops by what is skipped, so that it is still `max_steps` that ends the run."""
        epochs, steps_per_epoch, examples, *others, batches_per_epoch, max_steps = values(*arguments, **options)
        if is_stream:
            steps_per_epoch += steps_done
            batches_per_epoch += steps_done * args.gradient_accumulation_steps
        else:
            epochs += math.ceil(saved.samples / examples)
        return epochs, steps_per_epoch, examples, *others, batches_per_epoch, max_steps

    def position(start: Proceed, max_steps: int, steps_per_epoch: int, *others: object, **options: object) -> object:
        """The epochs that are done, and the batches to skip in the next one."""
        start(max_steps, steps_per_epoch, *others, **options)
        done = steps_done if is_stream else math.floor(trainer.state.epoch * steps_per_epoch + 1e-6)
        epochs, steps = divmod(done, steps_per_epoch)
        return epochs, steps * args.gradient_accumulation_steps

    with (
        patcher.wrapping(trainer, "set_initial_training_values", with_enough_data),
        patcher.wrapping(trainer, "_init_training_state", position),
    ):
        return train()


def _refusal(saved: Summary, args: Any, batch: int) -> str:
    if args.max_steps <= 0:
        harm, other_way = "change the run's length and its learning rates", "set max_steps"
    else:
        harm, other_way = "make this release of transformers skip or repeat data", "upgrade it"
    return (
        f"A step took {saved.batch} samples when this checkpoint was saved on {saved.ranks} ranks, and would take "
        f"{batch} on {args.world_size}. That would {harm}. Choose per_device_train_batch_size and "
        f"gradient_accumulation_steps so that a step takes {saved.batch} again, or {other_way}."
    )
