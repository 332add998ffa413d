"""https://github.com/huggingface/trl/issues/1723: FSDP1 cannot flatten a model prepared for k-bit training.

Also https://github.com/huggingface/alignment-handbook/issues/169: nor one with the default uint8 storage.
"""

import peft
from parameterized import parameterized

from tests.support import fsdp, jobs
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike
from tests.support.ranks import each_way, ranks, shows_fault


def train(path, storage, upcast):
    def build():
        model = jobs.load(path, storage=storage)
        if upcast:
            model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
        return jobs.add_lora(model, "float32" if upcast else "bfloat16")

    return fsdp.train_both(build, 1, efficient=False)


@parameterized.expand(
    each_way(
        ("uint8", False, "Cannot flatten integer dtype tensors"),
        ("bfloat16", True, "Must flatten tensors with uniform dtype"),
    )
)
def test_default_settings_work(way, storage, upcast, symptom):
    if shows_fault(way, "fsdp1_packed_weights"):
        assert all(symptom in error for error in ranks(way).errors(train, checkpoint(), storage, upcast))
    else:
        assert_trains_alike(ranks(way).run(train, checkpoint(), storage, upcast))
