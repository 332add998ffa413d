"""huggingface/peft#2105: nothing in a saved adapter says that it was trained on a quantized base."""

import json
import warnings
from pathlib import Path

import peft
import transformers as tf
from parameterized import parameterized

from tests.support import jobs
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require, scratch, shows_fault


def config():
    return peft.LoraConfig(target_modules=["q_proj"])


def save(path, folder, how, **settings):
    model = jobs.load(path, device_map=jobs.DEVICE, **settings)
    if how == "transformers":
        model.add_adapter(config())
        return model.save_pretrained(folder)
    if how == "after a merge":
        model = peft.get_peft_model(model, config()).merge_and_unload()
    model = peft.get_peft_model(model, config())
    if how == "two adapters":
        model.add_adapter("other", config())
    model.save_pretrained(folder, safe_serialization=how != "bin")


def descriptions(folder):
    """The fields of each JSON file."""
    return {path.name: json.loads(path.read_text()) for path in Path(folder).glob("*.json")}


def warnings_of_a_load(path, folder):
    base = tf.AutoModelForCausalLM.from_pretrained(path)
    with warnings.catch_warnings(record=True) as caught:
        peft.PeftModel.from_pretrained(base, folder)
    return [
        text for each in caught if each.category is UserWarning and "torch.load" not in (text := str(each.message))
    ]


@parameterized.expand(each_way("peft", "two adapters", "bin", "transformers"))
def test_the_adapter_says_how_its_base_was_quantized(way, how):
    require("bitsandbytes>=0.49", *["peft>=0.18"] * (how == "transformers"))
    ranks(way, world=1).run(save, checkpoint(), folder := scratch(), how, double=True)
    found = descriptions(Path(folder, "other" if how == "two adapters" else ""))
    if shows_fault(way, "record_base"):
        assert "nf4" not in json.dumps(found)
        return
    quantization = found["base_record.json"]["quantization"]
    assert (
        quantization["config"]["bnb_4bit_quant_type"] == "nf4" and quantization["config"]["bnb_4bit_use_double_quant"]
    )
    assert len(quantization["weights"]) == 14 and "model.layers.0.self_attn.q_proj.weight" in quantization["weights"]
    assert checkpoint() not in json.dumps(found["base_record.json"])
    assert ranks("stock", world=1).run(warnings_of_a_load, checkpoint(), folder) == [[]]


@parameterized.expand(each_way())
def test_adapters_of_two_bases_with_the_same_shapes_differ(way):
    def described(kind, how="peft"):
        ranks(way, world=1).run(save, checkpoint(kind), folder := scratch(), how, bits=None)
        found = descriptions(folder)
        del found["adapter_config.json"]  # It has the base's path.
        return [fields["fingerprint"] for fields in found.values()]

    assert (described("llama") == described("reseeded")) == shows_fault(way, "record_base")
    assert not any(described("llama", "after a merge"))
