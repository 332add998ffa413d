"""Merging an adapter into quantized weights is refused where rounding could lose the adapter."""

import peft
import pytest
import torch

from tests.support import jobs, zero3
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ranks, require, require_8bit


@pytest.fixture(autouse=True)
def peft_has_these_adapters_on_the_cpu():
    require("peft>=0.18")


def merge_a_small_adapter(path, bits, is_sharded, method):
    """The error, and whether the model is as it was."""
    with zero3.configured() if is_sharded else torch.no_grad():
        model = jobs.add_lora(jobs.load(path, bits=bits), lora_alpha=0.002)
        before = jobs.bits_of(model)
        try:
            getattr(model, method)()
        except ValueError as error:
            return str(error), jobs.bits_of(model) == before


@pytest.mark.parametrize(
    ("bits", "is_sharded", "method"),
    [(4, False, "merge_and_unload"), (4, True, "merge_and_unload"), (8, False, "merge_adapter")],
)
def test_a_merge_that_would_round_the_adapter_away(bits, is_sharded, method):
    require("deepspeed")
    require_8bit(bits)
    for error, is_unchanged in ranks().run(merge_a_small_adapter, checkpoint(), bits, is_sharded, method):
        assert "would keep only" in error and "quantshard merge" in error and is_unchanged


def merge_vera(path):
    config = peft.VeraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    peft.get_peft_model(jobs.load(path), config).merge_and_unload()


def test_a_merge_whose_rounding_cannot_be_checked():
    for error in ranks().errors(merge_vera, checkpoint()):
        assert error.startswith("UnsupportedSetupError") and "16-bit base" in error
