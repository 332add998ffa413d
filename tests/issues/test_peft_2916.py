"""https://github.com/huggingface/peft/issues/2916: `target_parameters` under FSDP1."""

from parameterized import parameterized

from tests.support import experts, fsdp, jobs
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require, shows_fault


def train_experts(path):
    accelerator = fsdp.accelerator(1, efficient=False)
    model = jobs.add_lora(jobs.load(path), target_modules=["v_proj"], target_parameters=experts.STACKS)
    model, optimizer = fsdp.prepare(accelerator, model)
    jobs.train_plainly(model, 1, optimizer)


@parameterized.expand(each_way())
def test_an_adapter_on_16_bit_experts_is_refused_by_name(way):
    require("transformers>=5")
    for error in ranks(way).errors(train_experts, checkpoint("small_mixtral")):
        if shows_fault(way, "refuse_untrainable_adapters"):
            assert "Output 0 of View" in error
        else:
            assert error.startswith("UnsupportedSetupError") and "Use FSDP2 or ZeRO-3" in error
