"""Trainer jobs with `auto_find_batch_size` that run out of memory at a chosen point."""

import torch
import torch.distributed as dist
import transformers as tf

from tests.support import jobs, trainers

ROWS = [{key: value[0].tolist() for key, value in jobs.batch(seed).items()} for seed in range(32)]


def exhaust_memory():
    torch.empty(2**50, dtype=torch.uint8, device=jobs.DEVICE)


class OutOfMemory(tf.TrainerCallback):
    """While the batch has more than one row, memory runs out at `place`, in the last micro-batch of step `step`."""

    def __init__(self, model, place, step):
        self.place, self.step, self.is_due, self.failures = place, step, False, 0
        model.get_base_model().model.layers[-1].mlp.register_forward_hook(self.after_mlp)

    def reach(self, place):
        if self.is_due and place == self.place:
            self.is_due, self.failures = False, self.failures + 1
            exhaust_memory()

    def after_mlp(self, module, inputs, output):
        self.reach("forward")
        if output.requires_grad:
            output.register_hook(lambda gradient: self.reach("backward"))

    def on_step_begin(self, args, state, control, **kwargs):
        if args.gradient_accumulation_steps == 1:
            self.on_substep_end(args, state, control)

    def on_substep_end(self, args, state, control, **kwargs):
        self.is_due = state.train_batch_size > 1 and state.global_step + 1 == self.step

    def on_optimizer_step(self, args, state, control, **kwargs):
        self.reach("optimizer")


def train(path, folder, engine, places=None, step=1, bits=4, own_optimizer=False, **options):
    """The losses. With `places`, one for each rank, the run starts at a batch of 2 and must retry at 1."""
    options |= {"auto_find_batch_size": bool(places), "per_device_train_batch_size": 2 if places else 1}
    args = trainers.arguments(engine, folder, **{"bf16": False, "lr_scheduler_type": "linear", **options})
    model = jobs.load(path, bits=bits, dtype="bfloat16" if args.bf16 else "float32", storage="uint8")
    model = jobs.add_lora(model, "float32", task_type="CAUSAL_LM", lora_dropout=0.2)
    trainer = trainers.trainer(model, args, ROWS)
    if own_optimizer:
        trainer.optimizer = torch.optim.AdamW(jobs.trainable(model), lr=0.01)
        trainer.lr_scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 1, 0.5)
    if places:
        trainer.add_callback(fault := OutOfMemory(model, places[dist.get_rank()], step))
    trainer.train()
    trainers.assert_engine(trainer, engine if dist.get_world_size() > 1 else None)
    assert not places or (fault.failures, trainer.state.train_batch_size) == (1, 1)
    return trainers.losses(trainer)
