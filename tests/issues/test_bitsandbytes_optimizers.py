"""https://github.com/bitsandbytes-foundation/bitsandbytes/issues/1633: its optimizers fail under FSDP2."""

import pytest

from tests.support import optimizers, resuming
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require, scratch, shows_fault


@cases(
    "way,setup,optim",
    fast=each_way(("fsdp2_full", "adamw_8bit")),
    slow=each_way(("fsdp2_sharded", "paged_adamw_32bit")),
)
def test_fsdp2_has_the_losses_of_zero3_and_resumes(way, setup, optim):
    optimizers.require_optimizers()
    require("deepspeed")
    path, first, second = checkpoint("whole_blocks"), scratch(), scratch()
    if shows_fault(way, "fsdp2_optimizers"):
        errors = ranks(way).errors(optimizers.train, path, first, setup, optim)
        assert all("optimizer_update_" in error and "sharding strategy" in error for error in errors)
        return
    straight, kinds = ranks(way).run(optimizers.train, path, first, setup, optim)[0]
    assert {dtype for dtype, _ in kinds} == {"torch.float32", *(["torch.uint8"] if "8bit" in optim else [])}
    resumed = ranks(way).run(optimizers.train, path, second, setup, optim, f"{first}/checkpoint-2")[0]
    assert resumed == (straight, kinds)
    assert resuming.adapter(f"{second}/checkpoint-5") == resuming.adapter(f"{first}/checkpoint-5")
    expected, _ = ranks().run(optimizers.train, path, scratch(), "zero3", optim, save_strategy="no")[0]
    assert straight == pytest.approx(expected, abs=2e-3 if "8bit" in optim else 1e-4)
    assert straight[-1] < straight[0] - 0.3
