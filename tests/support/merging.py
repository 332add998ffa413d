"""Adapters that peft saves, and what peft makes of them, to compare `quantshard merge` with."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from quantshard.cli import main
from tests.support.checkpoints import VOCABULARY
from tests.support.ranks import scratch


def load(path, auto=None, dtype=torch.bfloat16, **options):
    """Loads a checkpoint as its config's class, and checks that no key is missing or unexpected."""
    name = auto or json.loads(Path(path, "config.json").read_text())["architectures"][0]
    torch.manual_seed(0)
    model, found = getattr(tf, name).from_pretrained(path, torch_dtype=dtype, output_loading_info=True, **options)
    assert auto or not (found["missing_keys"] or found["unexpected_keys"]), found
    return model


def base_model(path, vocabulary=None, **options):
    model = load(path, **options)
    if vocabulary:
        model.resize_token_embeddings(vocabulary)
    return model


def trained(path, config, saving=None, **options):
    """The folder of a saved adapter whose trainable values all differ from their initial ones."""
    model = peft.get_peft_model(base_model(path, **options), config)
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder := scratch(), **saving or {})
    return folder


def lora(targets=("q_proj", "v_proj"), **options):
    targets = targets if isinstance(targets, str) else list(targets)
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 7, "target_modules": targets, **options})


def by_peft(path, adapter, **options):
    return peft.PeftModel.from_pretrained(base_model(path, **options), adapter, torch_device="cpu").merge_and_unload()


def merged(base, adapter, *options):
    """Runs `quantshard merge`, and returns the output folder."""
    main(["merge", str(base), str(adapter), str(out := Path(scratch(), "merged")), *map(str, options)])
    return out


def merged_like_peft(base, adapter, *options):
    return merged(base, adapter, "--rounding", "nearest", *options)


def assert_same_bits(model, reference):
    ours, theirs = model.state_dict(), reference.state_dict()
    assert ours.keys() == theirs.keys()
    different = [key for key, each in theirs.items() if each.dtype != ours[key].dtype or not each.equal(ours[key])]
    assert not different, different


def tensors_in(folder):
    return {key: each for path in Path(folder).glob("*.safetensors") for key, each in load_file(path).items()}


def edit_json(path, **fields):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))


def edit_tensors(folder, edit, name="adapter_model.safetensors"):
    tensors = {key: each.clone() for key, each in tensors_in(folder).items()}
    save_file(edit(tensors), Path(folder, name), {"format": "pt"})


def copy_of(path):
    return shutil.copytree(path, Path(scratch(), "copy"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def refusal(base, adapter, out=None, options=()):
    """Runs a merge that must be refused without writing anything, and returns its one-line message."""
    out = out or Path(scratch(), "out")
    before = out.exists() and contents(out)
    with pytest.raises(SystemExit) as exit_info:
        main(["merge", str(base), str(adapter), str(out), *options])
    assert (out.exists() and contents(out)) == before
    assert "\n" not in exit_info.value.code
    return exit_info.value.code


def save_tokenizer(folder, template=None, added=(), as_file=True):
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0")
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.add_special_tokens({"eos_token": added[0]} if added else {})
    tokenizer.save_pretrained(folder)
    if template and as_file:
        Path(folder, "chat_template.jinja").write_text(template)
    elif template:
        edit_json(Path(folder, "tokenizer_config.json"), chat_template=template)
