"""Jobs on a mixture of experts, which note whether tokens were sent or experts gathered."""

import contextlib
import logging

import torch
import torch.distributed as dist

from tests.support import experts, fsdp, jobs, zero3
from tests.support.ranks import ranks, require, require_engine

PREFETCH = {"stage3_max_live_parameters": 10**5, "stage3_prefetch_bucket_size": 10**4}
SENDING, GATHERING = "experts stay on their ranks", "experts are gathered"


def run(function, case, engine, *args, world=2, skip=(), **kwargs):
    """Each rank's result of `function(path, engine, ...)`. `case` has the arguments of `experts.source`."""
    require("transformers>=5.23")
    require_engine(engine)
    path = experts.source(*case)
    patches = {**experts.patches_for(path), "skip": skip}
    return ranks(world=world).run(function, path, engine, *args, patches=patches, **kwargs)


@contextlib.contextmanager
def choices():
    """A list that gets the lines in which this rank says what happens to the experts."""
    lines, logger, handler = [], logging.getLogger("quantshard"), logging.Handler()
    handler.emit = lambda record: lines.extend(
        filter(lambda line: "experts" in line and "because" in line, [record.getMessage()])
    )
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def assert_said(lines, text):
    """Rank 0 alone has said one line, with this text in it."""
    assert [text in line for line in lines] == [True] * (dist.get_rank() == 0), lines


def trained(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def full(parameter, gradient=False):
    """A copy of a trained parameter's values or gradient, under either engine."""
    if hasattr(parameter, "ds_id"):
        from deepspeed import utils

        return (utils.safe_get_full_grad if gradient else utils.safe_get_full_fp32_param)(parameter).clone()
    return (parameter.grad if gradient else parameter.detach()).full_tensor()


class Job:
    """A model under an engine, trained by SGD with clipping. `build` returns it with its adapter."""

    def __init__(self, stack, engine, build, accumulation=1, clip=0.0, dtype="float32", **settings):
        self.engine, self.accumulation, self.clip = engine, accumulation, clip
        if engine == "zero3":
            config = stack.enter_context(zero3.configured(dtype=dtype, accumulation=accumulation, **settings))
            self.model = build()
            self.taken = zero3.initialize(self.model, {**config, "gradient_clipping": clip})
        else:
            accelerator = fsdp.accelerator(int(engine[-1]), **settings)
            self.model = build()
            self.taken, self.optimizer = fsdp.prepare(accelerator, self.model)

    def step(self, batches, before_update=lambda: None):
        """The losses of one update."""
        losses = []
        for number, batch in enumerate(batches, 1):
            losses.append((loss := self.taken(**batch, use_cache=False).loss).item())
            self.taken.backward(loss) if self.engine == "zero3" else (loss / self.accumulation).backward()
            if number == len(batches):
                before_update()
            if self.engine == "zero3":
                self.taken.step()
        if self.engine != "zero3":
            if self.clip:
                torch.nn.utils.clip_grad_norm_(jobs.trainable(self.model), self.clip)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return losses


def route_to(model, expert):
    """Sends every token to one expert, so that all other ranks get none."""
    for module in model.modules():
        if type(module).__name__.endswith("Experts"):
            module.register_forward_pre_hook(lambda _, args: (args[0], torch.full_like(args[1], expert), args[2]))


def like_twin(model, twin):
    """Gives a model that no engine has taken yet the twin's adapter."""
    for name, parameter in trained(twin).items():
        trained(model)[name].data.copy_(parameter)
    return model
