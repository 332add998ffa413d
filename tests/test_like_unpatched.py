"""A job that works unpatched gives the same numbers patched, whichever patches these releases take."""

from parameterized import parameterized

from tests.support import fsdp, jobs, zero3
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ranks, require, scratch


def train(path, folder, engine):
    def build():
        return jobs.add_lora(jobs.load(path))

    if engine == "zero3":
        return zero3.train_both(build)
    if engine is None:
        return jobs.train_plainly(build())
    accelerator = fsdp.accelerator(1, efficient=False, state_dict_type="FULL_STATE_DICT")
    model, optimizer = fsdp.prepare(accelerator, build())
    losses = jobs.train_plainly(model, 2, optimizer)
    jobs.on_rank0(model.save_pretrained, folder, state_dict=accelerator.get_state_dict(model))
    return losses


@parameterized.expand([(None,), ("zero3",), ("fsdp1",)])
def test_the_losses_are_those_of_the_stock_libraries(engine):
    require("deepspeed" if engine == "zero3" else "accelerate")
    stock, patched = (ranks(way).run(train, checkpoint(), scratch(), engine) for way in ("stock", "patched"))
    assert patched == stock
