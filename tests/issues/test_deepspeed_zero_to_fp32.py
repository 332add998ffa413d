"""No report is known: zero_to_fp32.py converts packed bytes as if they were numbers."""

import runpy

import pytest
import torch.distributed as dist
from parameterized import parameterized

from tests.support import formats, jobs, zero3
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, scratch, shows_fault

pytest.importorskip("deepspeed")


def convert_a_checkpoint(path, folder):
    """The shapes that the script beside the checkpoint gives, or its error; and the keys without frozen weights."""
    with zero3.configured() as config:
        zero3.initialize(jobs.add_lora(jobs.load(path)), config).save_checkpoint(folder)
    dist.barrier()
    convert = runpy.run_path(f"{folder}/zero_to_fp32.py")["get_fp32_state_dict_from_zero_checkpoint"]
    trained = list(convert(folder, exclude_frozen_parameters=True))
    try:
        return {key: tuple(value.shape) for key, value in convert(folder).items()}, trained
    except (KeyError, ValueError) as error:
        return str(error), trained


def assert_refused(outcome):
    assert "quantized weights" in outcome and "--exclude_frozen_parameters" in outcome, outcome


@parameterized.expand(each_way())
def test_packed_weights_are_not_converted(way):
    for outcome, trained in ranks(way).run(convert_a_checkpoint, checkpoint(), scratch()):
        assert sum("lora_" in key for key in trained) == 8
        if shows_fault(way, "refuse_packed_to_fp32"):
            assert outcome["base_model.model.model.layers.0.mlp.up_proj.weight"][1] == 1
        else:
            assert_refused(outcome)


def test_fp8_layers_are_not_left_out():
    for outcome, _ in ranks().run(convert_a_checkpoint, formats.published("fp8"), scratch()):
        assert_refused(outcome)
