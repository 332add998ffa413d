"""What `quantshard merge` puts beside the weights, what it refuses, and what it leaves when it is stopped."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import peft
import pytest
import tokenizers
import torch
import transformers as tf

from benchmarks import checkpoints as large
from benchmarks.merge import write_adapter
from quantshard.cli import main
from tests.support import formats
from tests.support.checkpoints import VOCABULARY, checkpoint
from tests.support.commands import environment
from tests.support.merging import edit_json, edit_tensors, load, lora, merged, trained
from tests.support.ranks import require, scratch

pytestmark = pytest.mark.filterwarnings("ignore")

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def copy_of(path):
    return shutil.copytree(path, Path(scratch(), "copy"))


@pytest.fixture
def adapter():
    return Path(trained(checkpoint(), lora()))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def refusal(base, adapter, out=None):
    """The message. Nothing has been written."""
    out = out or Path(scratch(), "out")
    before = out.exists() and contents(out)
    with pytest.raises(SystemExit) as exit_info:
        main(["merge", str(base), str(adapter), str(out)])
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


@pytest.mark.parametrize("in_base", [True, False], ids=["file", "field"])
@pytest.mark.parametrize("in_adapter", [True, False, None], ids=["file", "field", "none"])
def test_the_adapters_tokenizer_and_template_win(capsys, in_base, in_adapter):
    require("transformers>=4.47")
    save_tokenizer(base := copy_of(checkpoint()), "base", as_file=in_base)
    (base / "added_tokens.json").write_text('{"<stale>": 101}')
    adapter = trained(checkpoint(), lora(), vocabulary=VOCABULARY + 1)
    save_tokenizer(adapter, None if in_adapter is None else "adapter", ["<end>"], in_adapter)
    tokenizer = tf.AutoTokenizer.from_pretrained(out := merged(base, adapter))
    assert tokenizer.chat_template == ("base" if in_adapter is None else "adapter")
    assert len(tokenizer) == load(out).config.vocab_size == VOCABULARY + 1
    assert tokenizer.convert_ids_to_tokens(VOCABULARY) == "<end>"
    assert "token 101. Add it to eos_token_id" in capsys.readouterr().err


def test_the_bases_files_come_along(capsys, adapter):
    save_tokenizer(base := copy_of(checkpoint()), "base")
    edit_json(base / "generation_config.json", max_new_tokens=77)
    for name in ("preprocessor_config.json", "LICENSE", "quantize_config.json", "optimizer.pt"):
        (base / name).write_text("{}")
    before = contents(base) | contents(adapter)
    out = merged(base, adapter)
    assert contents(base) | contents(adapter) == before
    assert load(out).generation_config.max_new_tokens == 77
    left_out = {each.name for each in base.iterdir()} - {each.name for each in out.iterdir()}
    assert left_out == {"model.safetensors", "quantize_config.json", "optimizer.pt"}
    assert "Merging: 100%" in capsys.readouterr().err


def test_a_processor_keeps_its_own_template_and_takes_the_adapters_settings(adapter):
    save_tokenizer(base := copy_of(checkpoint()), "text", as_file=False)
    (base / "chat_template.json").write_text('{"chat_template": "images"}')
    (base / "processor_config.json").write_text('{"patch_size": 14, "image_processor": {"size": 224}}')
    save_tokenizer(adapter, "text")
    assert (merged(base, adapter) / "chat_template.json").exists()
    (adapter / "preprocessor_config.json").write_text('{"size": 336}')
    assert json.loads((merged(base, adapter) / "processor_config.json").read_text()) == {"patch_size": 14}


def test_a_new_classifier_gets_the_tokenizers_padding():
    edit_json((base := copy_of(checkpoint())) / "config.json", pad_token_id=None)
    adapter = trained(base, lora(task_type="SEQ_CLS"), auto="AutoModelForSequenceClassification")
    save_tokenizer(adapter, added=["w7"])
    edit_json(Path(adapter, "tokenizer_config.json"), pad_token="w7")
    assert load(merged(base, adapter)).config.pad_token_id == 7


def test_what_the_config_promises_and_the_tensors_lack(capsys, adapter):
    merged(checkpoint(), adapter)
    assert "warning" not in capsys.readouterr().err
    merged(checkpoint("tall"), adapter)
    assert "no LoRA for model.layers.2.self_attn.q_proj.weight (and 11 more)" in capsys.readouterr().err
    edit_json(adapter / "adapter_config.json", trainable_token_indices=[1])
    assert "no trainable_tokens_delta" in refusal(checkpoint(), adapter)
    edit_json(adapter / "adapter_config.json", modules_to_save=["lm_head"])
    assert "no lm_head.weight" in refusal(checkpoint(), adapter)


@pytest.mark.parametrize(
    ("fields", "message"), [({"lora_alpha": "16"}, "'16' for lora_alpha"), ({"rank_pattern": {"(": 4}}, "no regular")]
)
def test_a_config_that_was_edited_wrongly(adapter, fields, message):
    edit_json(adapter / "adapter_config.json", **fields)
    assert message in refusal(checkpoint(), adapter)


def test_tokens_without_embeddings_are_warned_of(capsys, adapter):
    save_tokenizer(adapter, added=["<new>"])
    merged(checkpoint(), adapter)
    assert "adds <new>, but the embeddings have only 101 rows" in capsys.readouterr().err


def test_lora_on_one_of_two_tied_layers_is_warned_of(capsys):
    merged(checkpoint("tied"), trained(checkpoint("tied"), lora(["lm_head"])))
    assert "are tied" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (lambda: peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]), "IA3"),
        (lambda: peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "PROMPT_TUNING"),
        (lambda: lora(init_lora_weights="pissa"), "pissa"),
    ],
)
def test_other_adapters_are_refused_by_name(config, name):
    assert name in refusal(checkpoint(), trained(checkpoint(), config()))


@pytest.mark.parametrize("setting", ["alora_invocation_tokens", "layer_replication", "use_qalora", "a_later_variant"])
def test_variants_of_lora_are_refused_by_name(adapter, setting):
    edit_json(adapter / "adapter_config.json", **{setting: [1]})
    assert setting in refusal(checkpoint(), adapter)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"base_model.model.model.layers.7.mlp.up_proj.lora_A.weight": (4, 64)},
            "layers.7.mlp.up_proj.lora_A.weight m",
        ),
        ({"base_model.model.v_head.weight": (1, 64)}, "v_head.weight matches nothing"),
        ({f"{Q_PROJ}.lora_magnitude_vector": (64,)}, "lora_magnitude_vector matches nothing"),
        ({f"{Q_PROJ}.lora_B.weight": None}, "has no lora_B for model.layers.0.self_attn.q_proj"),
        ({f"{Q_PROJ}.lora_B.weight": (65, 4)}, "has shape (65, 4), but the model needs (64, 4)"),
        ({f"{Q_PROJ}.lora_A.weight": (0,)}, "without being gathered"),
        ({"base_model.model.model.norm.weight": (63,)}, "has shape (63,)"),
        ({"base_model.model.model.embed_tokens.weight": (105, 64)}, "105 rows of lm_head.weight"),
    ],
)
def test_each_tensor_is_checked_first(adapter, changes, message):
    new = {key: torch.zeros(shape) for key, shape in changes.items() if shape}
    edit_tensors(adapter, lambda tensors: {key: tensors[key] for key in tensors.keys() - changes.keys()} | new)
    assert message in refusal(checkpoint(), adapter)


def test_a_base_that_is_not_whole_is_refused(adapter):
    next((base := copy_of(checkpoint(layout="sharded"))).glob("model-00002*")).unlink()
    assert "model-00002" in refusal(base, adapter)
    os.truncate((base := copy_of(checkpoint())) / "model.safetensors", 10_000)
    assert "truncated" in refusal(base, adapter)
    edit_json((base := copy_of(checkpoint())) / "config.json", intermediate_size=128)
    assert "but its config says" in refusal(base, adapter)
    edit_json((base := copy_of(checkpoint())) / "config.json", num_hidden_layers=3)
    assert "has no model.layers.2." in refusal(base, adapter)


def test_a_base_that_cannot_be_decoded_is_refused():
    adapter, base = trained(checkpoint("biased"), lora()), formats.published("gptq")
    assert "3-bit GPTQ cannot be decoded" in refusal(formats.edited(base, bits=3), adapter)
    assert "is in hqq" in refusal(formats.edited(base, quant_method="hqq"), adapter)
    edit_json(Path(base := formats.edited(formats.published("fp8")), "config.json"), quantization_config=None)
    assert "does not say how to decode" in refusal(base, adapter)


def test_arguments_in_the_wrong_order(adapter):
    assert "has no adapter_config.json" in refusal(adapter, checkpoint())
    assert "no such folder" in refusal("./nowhere", adapter)


def test_it_never_writes_into_its_inputs_or_over_files(adapter):
    base, full = copy_of(checkpoint()), Path(scratch())
    (full / ".hidden").touch()
    (link := Path(scratch(), "link")).symlink_to(base)
    for out in (base, adapter, base / "merged", adapter / "a/b", link / "merged"):
        assert "never writes into" in refusal(base, adapter, out)
    assert "has files in it" in refusal(base, adapter, full)
    assert "is a file" in refusal(base, adapter, full / ".hidden")


def test_two_merges_do_not_share_a_folder(adapter):
    (unfinished := Path(scratch(), "unfinished-merge")).mkdir()
    with filelock.FileLock(unfinished / "lock"):
        assert "another merge" in refusal(checkpoint(), adapter, unfinished.parent)


def sparse(shape, **changes):
    """A base that takes no room, and its adapter."""
    base, adapter = Path(scratch()), Path(scratch())
    config = tf.LlamaConfig(**large.SHAPES[shape] | changes, architectures=["LlamaForCausalLM"])
    config.save_pretrained(base)
    with torch.device("meta"):
        large.write_sparse(base / "model.safetensors", tf.LlamaForCausalLM(config).bfloat16().state_dict())
    write_adapter(base, adapter, rank=1, layers=1)
    return base, adapter


def test_free_space_is_checked_first():
    rows = shutil.disk_usage(scratch()).free // 512
    assert "GiB free" in refusal(*sparse("tiny", vocab_size=rows))


def test_a_failed_write_leaves_nothing(adapter):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    base, adapter = sparse("tiny", vocab_size=2**18)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**26, limits[1]))
    try:
        assert "File too large" in refusal(base, adapter)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("kill", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.rest)])
def test_a_killed_merge_leaves_no_model_and_can_be_run_again(adapter, kill):
    out, inputs = Path(scratch(), "out"), sparse("tiny", vocab_size=2**21)
    with subprocess.Popen([sys.executable, "-m", "quantshard", "merge", *inputs, out], env=environment()) as process:
        while not list(out.glob("*/*/*.safetensors")) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(kill)
    assert process.returncode
    assert [each.name for each in out.glob("*")] == ["unfinished-merge"] * (kill == signal.SIGKILL)
    assert not list(out.rglob("config.json"))
    main(["merge", checkpoint(), str(adapter), str(out)])
    assert load(out).config.vocab_size == VOCABULARY
    assert not (out / "unfinished-merge").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_far_below_one_tensor():
    base, adapter = sparse("tiny", hidden_size=2**13, intermediate_size=2**15, num_hidden_layers=1)
    command = [sys.executable, "-m", "benchmarks.merge", base, scratch(), "--adapter", adapter]
    figures = json.loads(subprocess.run(command, env=environment(), capture_output=True, check=True).stdout)
    assert figures["written"] >= 1.5
    assert figures["host"] < 0.4  # One matrix has 0.5 GiB, and its update twice that.
