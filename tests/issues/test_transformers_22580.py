"""https://github.com/huggingface/transformers/issues/22580: a run on other GPUs loses its place in the data."""

import pytest

from tests.support import resizing, resuming
from tests.support.cases import cases
from tests.support.ranks import each_way, require, shows_fault

FSDP2 = {"engine": "fsdp2", "max_steps": 4}


def straight(way):
    resuming.require_setup("fsdp2_full", "lora")
    if way == "stock":
        require("bitsandbytes>=0.50")  # Older ones cannot save a 4-bit model under FSDP2.
    folder, ((losses, rows), (_, other_rows)) = resizing.run(2, way, **FSDP2)
    return f"{folder}/checkpoint-2", losses, rows[3:6] + other_rows[3:6]


@cases("way", fast=[way for (way,) in each_way()])
def test_smaller_steps_on_fewer_ranks_do_not_repeat_rows(way):
    saved, _, second_step = straight(way)
    if shows_fault(way, "check_resume_position"):
        _, ((_, rows),) = resizing.run(1, way, resume=saved, batch=3, **FSDP2)
        assert sorted(rows) == sorted(second_step)
    else:
        _, (error,) = resizing.run(1, way, "errors", resume=saved, batch=3, **FSDP2)
        assert error.startswith("UnsupportedSetupError") and "at epoch 0.5" in error and "from epoch 0.25" in error


@pytest.mark.slow
def test_both_ways_out_resume():
    saved, losses, _ = straight("patched")
    halves = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    assert resizing.run(3, resume=saved, **halves, **FSDP2)[1][0][0] == pytest.approx(losses, abs=1e-4)
    _, ((resumed, rows),) = resizing.run(1, resume=saved, batch=3, ignore_data_skip=True, **FSDP2)
    assert len(resumed) == 4 and len(rows) == 6
