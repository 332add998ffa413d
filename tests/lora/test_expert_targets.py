"""A script is told when its `target_modules` treats the experts in a way that it may not expect."""

import pytest

from tests.support import experts, jobs, zero3
from tests.support.cases import cases
from tests.support.checks import our_warnings
from tests.support.experts import source
from tests.support.ranks import ranks, require


@pytest.fixture(autouse=True)
def zero3_is_installed():
    require("transformers>=5", "deepspeed")


def warnings_of_a_step(path, targets):
    with our_warnings() as messages, zero3.configured() as config:
        model = jobs.add_lora(experts.load(path, "bfloat16"), target_modules=targets)
        losses = zero3.train(zero3.initialize(model, config))
    assert losses[1] < losses[0]
    return messages


@cases(
    "case, targets, warned, logged",
    fast=[
        (("fp8", "llama4_text", "fused"), "all-linear", "", "experts get no adapter"),
        (("mxfp4", "gpt_oss"), ["q_proj"], "", ""),
    ],
    slow=[(("float8", "llama4_text", "apart"), "all-linear", "which the 16-bit model cannot load", "")],
)
def test_a_surprising_choice_of_targets_is_warned_about_or_logged(case, targets, warned, logged):
    messages = ranks().run(warnings_of_a_step, source(*case), targets)[0]
    assert [warned in message for message in messages] == [True] * bool(warned)
    assert ("experts get no adapter" in ranks().output) == bool(logged)
