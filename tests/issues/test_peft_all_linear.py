"""No report is known: `target_modules="all-linear"` takes layers that peft cannot adapt."""

import copy

import peft
import transformers as tf
from parameterized import parameterized

from tests.support import jobs
from tests.support.families.architectures import ARCHITECTURES
from tests.support.ranks import each_way, ranks, require, shows_fault


def adapted_layers(family):
    config = tf.CONFIG_MAPPING[family].from_dict(copy.deepcopy(ARCHITECTURES[family]))
    model = tf.AutoModelForCausalLM.from_config(config).to(jobs.DEVICE)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    jobs.loss_of(model).backward()
    return {name.split(".")[-4] for name, each in model.named_parameters() if each.grad is not None}


@parameterized.expand(
    each_way(
        ("deepseek_v4", "o_b_proj", "o_a_proj", "RuntimeError: The size of tensor a (192) must match"),
        ("nemotron_h", "in_proj", "out_proj", "ValueError: [PEFT:PeftType.LORA] Module 'out_proj' is incompatible"),
    )
)
def test_all_linear_trains(way, family, adapted, left_out, symptom):
    require("transformers>=5.27", "peft>=0.22")
    if shows_fault(way, "all_linear_adaptable_only"):
        assert all(error.startswith(symptom) for error in ranks(way).errors(adapted_layers, family))
    else:
        assert all(adapted in names and left_out not in names for names in ranks(way).run(adapted_layers, family))
