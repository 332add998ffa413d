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
import torch
import transformers as tf

from benchmarks import checkpoints as large
from benchmarks.merge import write_adapter
from quantshard.cli import main
from tests.support import formats
from tests.support.checkpoints import VOCABULARY, checkpoint
from tests.support.commands import environment
from tests.support.merging import (
    assert_same_bits,
    contents,
    copy_of,
    edit_json,
    edit_tensors,
    load,
    lora,
    merged,
    refusal,
    save_tokenizer,
    tensors_in,
    trained,
)
from tests.support.ranks import require, scratch
from tests.support.stale_copies import with_copies

pytestmark = pytest.mark.filterwarnings("ignore")

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def adapter():
    return Path(trained(checkpoint(), lora()))


@pytest.mark.parametrize("in_base", [True, False], ids=["file", "field"])
@pytest.mark.parametrize("in_adapter", [True, False, None], ids=["file", "field", "none"])
def test_the_adapters_tokenizer_and_template_win(in_base, in_adapter):
    require("transformers>=4.47")
    save_tokenizer(base := copy_of(checkpoint()), "base", as_file=in_base)
    (base / "added_tokens.json").write_text('{"<stale>": 101}')
    adapter = trained(checkpoint(), lora(), vocabulary=VOCABULARY + 1)
    save_tokenizer(adapter, None if in_adapter is None else "adapter", ["<end>"], in_adapter)
    tokenizer = tf.AutoTokenizer.from_pretrained(out := merged(base, adapter))
    assert tokenizer.chat_template == ("base" if in_adapter is None else "adapter")
    assert len(tokenizer) == load(out).config.vocab_size == VOCABULARY + 1
    assert tokenizer.convert_ids_to_tokens(VOCABULARY) == "<end>"


def test_the_bases_other_files_are_copied(capsys, adapter):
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


def test_a_tensor_that_the_config_needs_and_the_adapter_lacks_is_refused(adapter):
    assert "no LoRA for model.layers.2.self_attn.q_proj.weight (and 11 more)" in refusal(checkpoint("tall"), adapter)
    edit_json(adapter / "adapter_config.json", trainable_token_indices=[1])
    assert "no trainable_tokens_delta" in refusal(checkpoint(), adapter)
    edit_json(adapter / "adapter_config.json", modules_to_save=["lm_head"])
    assert "no lm_head.weight" in refusal(checkpoint(), adapter)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"lora_alpha": "16"}, "'16' for lora_alpha"),
        ({"lora_alpha": float("nan")}, "nan for lora_alpha"),
        ({"r": 10**9}, "from 1 to 65,536"),
        ({"rank_pattern": {"(": 4}}, "no regular"),
        ({"rank_pattern": ["q_proj"]}, "for rank_pattern, which must be an object"),
        ({"use_rslora": "false"}, "must be true or false"),
        ({"modules_to_save": "lm_head"}, "must be a list of names"),
        ({"trainable_token_indices": [10**12]}, "for trainable_token_indices"),
        ({"target_modules": 7}, "for target_modules"),
    ],
)
def test_a_config_that_was_edited_wrongly(adapter, fields, message):
    edit_json(adapter / "adapter_config.json", **fields)
    assert message in refusal(checkpoint(), adapter)


def test_the_lora_rank_may_be_a_float(adapter):
    expected = contents(merged(checkpoint(), adapter)).values()
    edit_json(adapter / "adapter_config.json", r=4.0)
    assert sorted(contents(merged(checkpoint(), adapter)).values()) == sorted(expected)


def test_tokens_without_embeddings_are_refused(adapter):
    save_tokenizer(adapter, added=["<new>"])
    assert "adds '<new>', but the embeddings have only 101 rows" in refusal(checkpoint(), adapter)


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


def test_an_incomplete_base_is_refused(adapter):
    next((base := copy_of(checkpoint(layout="sharded"))).glob("model-00002*")).unlink()
    assert "model-00002" in refusal(base, adapter)
    os.truncate((base := copy_of(checkpoint())) / "model.safetensors", 10_000)
    assert "truncated" in refusal(base, adapter)
    edit_json((base := copy_of(checkpoint())) / "config.json", intermediate_size=128)
    assert "but its config says" in refusal(base, adapter)
    edit_json((base := copy_of(checkpoint())) / "config.json", num_hidden_layers=3)
    edit_json(adapter / "adapter_config.json", layers_to_transform=[0, 1])
    assert "base has no model.layers.2." in refusal(base, adapter)
    edit_tensors(
        base := copy_of(checkpoint()), lambda t: {k: t[k] for k in t if "lm_head" not in k}, "model.safetensors"
    )
    assert "base has no lm_head.weight" in refusal(base, adapter)


def test_a_base_that_cannot_be_decoded_is_refused():
    adapter, base = trained(checkpoint("biased"), lora()), formats.published("gptq")
    assert "3-bit GPTQ cannot be decoded" in refusal(formats.edited(base, bits=3), adapter)
    assert "quantshard: " in refusal(formats.edited(formats.published("fp8"), weight_block_size=[0, 0]), adapter)
    assert "is in hqq" in refusal(formats.edited(base, quant_method="hqq"), adapter)
    edit_json(Path(base := formats.edited(formats.published("fp8")), "config.json"), quantization_config=None)
    assert "does not say how to decode" in refusal(base, adapter)


@pytest.mark.parametrize(
    ("key", "tensor"),
    [
        ("model.layers.0.mlp.up_proj.pre_quant_scale", torch.ones(64)),
        ("model.layers.0.mlp.up_proj.weight_scale", torch.ones(1)),
        ("model.layers.2.mlp.up_proj.qweight", torch.ones(8, 160, dtype=torch.int32)),
        ("mtp.proj.weight", torch.ones(8, 8).to(torch.float8_e4m3fn)),
    ],
)
def test_no_tensor_of_a_quantized_layer_is_written_undecoded(adapter, key, tensor):
    edit_tensors(base := copy_of(checkpoint()), lambda tensors: tensors | {key: tensor}, "model.safetensors")
    assert f"{key} is of a quantized layer" in refusal(base, adapter)


def test_an_old_checkpoints_masks_are_not_taken_for_codes(adapter):
    old = {"model.layers.0.self_attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8), "logit_scale": torch.ones(1)}
    edit_tensors(base := copy_of(checkpoint()), lambda tensors: tensors | old, "model.safetensors")
    assert tensors_in(merged(base, adapter)).keys() >= old.keys()


def test_arguments_in_the_wrong_order(adapter):
    assert "has no adapter_config.json" in refusal(adapter, checkpoint())
    assert "no such folder" in refusal("./nowhere", adapter)


def test_a_merge_never_writes_into_its_inputs_or_over_files(adapter):
    base, full = copy_of(checkpoint()), Path(scratch())
    (full / ".hidden").touch()
    (link := Path(scratch(), "link")).symlink_to(base)
    for out in (base, adapter, base / "merged", adapter / "a/b", link / "merged"):
        assert "never writes into" in refusal(base, adapter, out)
    assert "has files in it" in refusal(base, adapter, full)
    assert "is a file" in refusal(base, adapter, full / ".hidden")


def test_a_folder_with_only_the_systems_files_counts_as_empty(adapter):
    ((out := Path(scratch())) / "lost+found").mkdir()
    (out / ".DS_Store").touch()
    main(["merge", checkpoint(), str(adapter), str(out)])
    assert load(out).config.vocab_size == VOCABULARY
    assert (out / "lost+found").is_dir()


def test_nobody_gains_access_to_a_file(adapter):
    (base := copy_of(checkpoint())).chmod(0o750)
    (base / "LICENSE").write_text("Free.")
    adapter.chmod(0o755)
    for path in (*base.iterdir(), *adapter.iterdir()):
        path.chmod(0o444)
    (base / "generation_config.json").chmod(0o600)
    (adapter / "adapter_model.safetensors").chmod(0o640)
    before = os.umask(0o022)
    try:
        out = merged(base, adapter)
    finally:
        os.umask(before)
    names = ".", "LICENSE", "config.json", "generation_config.json", "model-00001-of-00001.safetensors"
    assert [(out / name).stat().st_mode & 0o777 for name in names] == [0o750, 0o644, 0o644, 0o600, 0o640]


def test_only_the_code_that_is_named_or_imported_is_copied(adapter):
    base = copy_of(checkpoint())
    edit_json(base / "config.json", auto_map={"AutoModel": "modeling.Model", "AutoConfig": "a/b--absent.Config"})
    (base / "preprocessor_config.json").write_text('{"auto_map": {"AutoProcessor": "processing.Processor"}}')
    code = {"modeling": "from .layers import Layer", "layers": "from .modeling import Model", "processing": ""}
    for name, text in (code | {"train": "TOKEN = 1"}).items():
        (base / f"{name}.py").write_text(text)
    save_tokenizer(adapter)
    edit_json(adapter / "tokenizer_config.json", auto_map={"AutoTokenizer": ["words.Words", None]})
    for name in ("words.py", "zero_to_fp32.py"):
        (adapter / name).touch()
    assert {path.stem for path in merged(base, adapter).glob("*.py")} == {*code, "words"}


@pytest.mark.parametrize("stray", ["label_vocab.json", "best.model", "._tokenizer.model", "vocab.json"])
def test_a_stray_file_is_not_taken_for_a_tokenizer(adapter, stray):
    save_tokenizer(base := copy_of(checkpoint()))
    (adapter / stray).write_text("{}")
    if stray != "vocab.json":
        shutil.copy(base / "tokenizer_config.json", adapter)
    assert tf.AutoTokenizer.from_pretrained(out := merged(base, adapter))("w7").input_ids == [7]
    assert not (out / stray).exists()


@pytest.mark.parametrize("how", ["added", "in the vocabulary", "no generation config"])
def test_the_merged_model_stops_at_the_tokenizers_eos_token(adapter, how):
    base, prompt = copy_of(checkpoint()), torch.tensor([[5, 6]])
    first = load(merged(base, adapter)).generate(prompt, max_new_tokens=1)[0, -1].item()
    save_tokenizer(adapter, added=[f"w{first}"] if how == "added" else ())
    edit_json(adapter / "tokenizer_config.json", eos_token=f"w{first}")
    if how == "no generation config":
        (base / "generation_config.json").unlink()
    model = load(merged(base, adapter))
    assert model.generate(prompt, max_new_tokens=8).tolist() == [[5, 6, first]]
    assert model.generation_config.eos_token_id == [2, first]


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


@pytest.mark.slow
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


@pytest.mark.parametrize("kind", ["stale both ways", "stale index"])
def test_of_a_tensor_in_two_files_the_indexs_copy_is_merged(adapter, kind):
    assert_same_bits(load(merged(with_copies(kind), adapter)), load(merged(checkpoint(), adapter)))
