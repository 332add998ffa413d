"""How LLaMA-Factory configures the load of a quantized model under ZeRO-3."""

import transformers as tf
from parameterized import parameterized

from tests.support import formats, trainers
from tests.support.ranks import each_way, ranks, require, scratch, shows_fault


def quantization_for(path, method="lora", new_adapter=False, **options):
    """The `quantization_config` that LLaMA-Factory adds to the load."""
    from llamafactory.hparams import DataArguments, FinetuningArguments, ModelArguments, parser
    from llamafactory.model import patcher

    args, added = trainers.arguments("zero3", scratch()), {}
    model_args = ModelArguments(model_name_or_path=path, **options)
    finetuning = FinetuningArguments(finetuning_type=method, create_new_adapter=new_adapter)
    parser._verify_model_args(model_args, DataArguments(), finetuning)
    patcher.configure_quantization(tf.AutoConfig.from_pretrained(path), None, model_args, args.do_train, added)
    return {key: type(value).__name__ for key, value in added.items()}


@parameterized.expand(each_way())
def test_a_lora_trains_on_a_checkpoint_as_it_is(way):
    require("llamafactory")
    group, awq, fp8 = ranks(way), formats.published("awq"), formats.published("fp8-128")
    assert group.run(quantization_for, fp8, "full")[0]["quantization_config"] == "FineGrainedFP8Config"
    if shows_fault(way, "llamafactory_keep_packed"):
        assert "incompatible with PTQ-quantized models" in group.errors(quantization_for, awq)[0]
        assert "quantization_config" in group.run(quantization_for, fp8)[0]
    else:
        assert group.run(quantization_for, awq) == group.run(quantization_for, fp8) == [{}, {}]
        assert group.run(quantization_for, formats.published("mxfp4", "small_gpt_oss")) == [{}, {}]
        assert group.run(quantization_for, fp8, adapter_name_or_path="earlier") == [{}, {}]
        for merging in ({"adapter_name_or_path": "a,b"}, {"adapter_name_or_path": "a", "new_adapter": True}):
            assert "quantization_config" in group.run(quantization_for, fp8, **merging)[0]
        eight_bits = group.run(quantization_for, f"{awq}/twin", quantization_bit=8)
        assert eight_bits[0] == {"quantization_config": "BitsAndBytesConfig"}
