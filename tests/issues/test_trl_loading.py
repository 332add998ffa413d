"""How TRL's trainers load a quantized checkpoint that they are given by name."""

import json

import peft
import transformers as tf
from parameterized import parameterized

from tests.support import experts, formats, jobs, trainers
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require, scratch, shows_fault


def sft(path, folder, engine="zero3", lora=None, steps=0, bits=None, **load):
    """The dtypes of the model's frozen parameters, and the losses."""
    import datasets
    import trl

    args = trainers.arguments(engine, folder, trl.SFTConfig, model_init_kwargs={"dtype": "bfloat16", **load})
    trainer = trl.SFTTrainer(
        path,
        args,
        train_dataset=datasets.Dataset.from_list(trainers.ROWS),
        processing_class=trainers.tokenizer(),
        quantization_config=bits and tf.BitsAndBytesConfig(load_in_4bit=True),
        peft_config=None if lora is None else peft.LoraConfig(**{"target_modules": ["q_proj"], **lora}),
    )
    dtypes = {str(each.dtype) for each in trainer.model.parameters()}
    if steps:
        trainer.train()
        trainers.assert_engine(trainer, engine)
        trainer.save_model(folder)
    return dtypes, trainers.losses(trainer)


@parameterized.expand(each_way())
def test_a_lora_leaves_fp8_packed(way):
    require("trl>=1.20")
    for dtypes, _ in ranks(way).run(sft, formats.published("fp8-128"), scratch(), lora={}):
        assert ("torch.uint8" in dtypes) != shows_fault(way, "trl_keep_packed")


def refusal(path, **options):
    """The error, and whether it came before `from_pretrained` had returned."""
    import traceback

    try:
        sft(path, scratch(), bits=4, **options)
    except ValueError as error:
        return str(error), "from_pretrained" in (each.name for each in traceback.extract_tb(error.__traceback__))


@parameterized.expand(each_way())
def test_a_misspelt_target_is_refused_before_the_weights_are_read(way):
    require("trl>=1.20", "bitsandbytes")
    for message, is_early in ranks(way).run(refusal, checkpoint(), lora={"target_modules": ["qproj"]}):
        assert "qproj" in message
        assert is_early != shows_fault(way, "check_adapter_before_load")


def adapt_experts(path, folder):
    """The dropout of the linear layers, and that in the saved config."""
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=experts.STACKS, lora_dropout=0.05)
    model = peft.get_peft_model(jobs.load(path, bits=None), config)
    model.save_pretrained(folder)
    with open(f"{folder}/adapter_config.json") as file:
        saved = json.load(file)["lora_dropout"]
    return {each.p for each in model.modules() if type(each).__name__ == "Dropout"}, saved, config.lora_dropout


def reopen(path, folder):
    return list(peft.PeftModel.from_pretrained(jobs.load(path, bits=None), folder).peft_config)


@parameterized.expand(each_way())
def test_a_lora_on_experts_takes_trls_default_dropout(way):
    require("transformers>=5", "peft>=0.18")
    arguments = checkpoint("small_qwen3_moe"), scratch()
    if shows_fault(way, "dropout_beside_experts"):
        assert "does not work with lora_dropout != 0" in ranks(way, 1).errors(adapt_experts, *arguments)[0]
    else:
        assert ranks(way, 1).run(adapt_experts, *arguments) == [({0.05}, 0.0, 0.05)]
        assert ranks("stock", 1).run(reopen, *arguments) == [["default"]]
