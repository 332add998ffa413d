"""No report is known: transformers lacks Kimi-K2's `model_type`, and so the conversions of its experts."""

from pathlib import Path

import pytest
import torch
import transformers as tf
from parameterized import parameterized

from tests.support import jobs
from tests.support.ranks import each_way, ranks, shows_fault


def kimi_in_16_bits():
    """The folder, and the same checkpoint under DeepSeek-V3's type."""
    # These import quantshard, which the ranks that test the diffs must not.
    from tests.support import merging
    from tests.support.families.writing import released

    twin = f"{released('Kimi-K2')}/twin"
    merging.edit_json(Path(folder := merging.copy_of(twin), "config.json"), model_type="kimi_k2")
    return str(folder), twin


def weights(path, name, **options):
    return jobs.bits_of(getattr(tf, name).from_pretrained(path, dtype=torch.float32, **options))


@parameterized.expand(each_way())
def test_it_loads_with_its_experts(way):
    (path, twin), run = kimi_in_16_bits(), ranks(way).run
    expected, by_name = run(weights, twin, "AutoModelForCausalLM")[0], run(weights, path, "DeepseekV3ForCausalLM")[0]
    wrong = {key.partition(".mlp.")[2] for key in expected if by_name[key] != expected[key]}
    if shows_fault(way, "alias_model_types"):
        assert wrong == {"experts.gate_up_proj", "experts.down_proj"}
        errors = ranks(way).errors(weights, path, "AutoModelForCausalLM", trust_remote_code=False)
        assert all("contains custom code" in error for error in errors)
    else:
        assert not wrong
        assert run(weights, path, "AutoModelForCausalLM")[0] == expected


def own_classes(path):
    config = tf.AutoConfig.from_pretrained(path, trust_remote_code=True)
    with pytest.raises(ValueError, match="custom code"):
        tf.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    return type(config).__module__.rpartition(".")[2], config.model_type


@parameterized.expand(each_way())
def test_its_own_config_class_and_tokenizer_are_not_replaced(way):
    path, _ = kimi_in_16_bits()
    code = "from transformers import PreTrainedConfig\nclass DeepseekV3Config(PreTrainedConfig):\n    pass\n"
    Path(path, "configuration_deepseek.py").write_text(code)
    tokenizer = (
        '{"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["own.TikTokenTokenizer", null]}}'
    )
    Path(path, "tokenizer_config.json").write_text(tokenizer)
    assert ranks(way, world=1).run(own_classes, path) == [("configuration_deepseek", "kimi_k2")]
