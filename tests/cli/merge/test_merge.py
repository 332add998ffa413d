"""`quantshard merge` gives the bits of peft's `merge_and_unload`, in a folder that stock transformers opens."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

from quantshard.cli.merge import lazy
from tests.support import formats, jobs, packers
from tests.support.cases import cases
from tests.support.checkpoints import VOCABULARY, checkpoint
from tests.support.merging import (
    assert_same_bits,
    by_peft,
    edit_json,
    edit_tensors,
    load,
    lora,
    merged,
    merged_like_peft,
    refusal,
    tensors_in,
    trained,
)
from tests.support.ranks import require, scratch

pytestmark = pytest.mark.filterwarnings("ignore")

MORE = {"vocabulary": VOCABULARY + 5}
FLOAT32 = {"dtype": torch.float32}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ENDS = ["embed_tokens", "lm_head"]
NEW = ("transformers>=5", "peft>=0.22")
CLASSIFIER = {"auto": "AutoModelForSequenceClassification", "num_labels": 3}


@pytest.fixture(autouse=True)
def several_blocks_in_each_tensor(monkeypatch):
    require("peft>=0.18")
    monkeypatch.setattr(lazy, "BLOCK_VALUES", 1000)


def case(name, kind, config, options=None, needs=()):
    """An entry of `CASES`: a model, a function that makes the adapter's config, load options and required releases."""
    return name, (kind, config, options or {}, needs)


CASES = dict(
    [
        case("lora", "llama", lambda: lora("all-linear")),
        case("odd-sizes", "odd", lambda: lora("all-linear")),
        case("float16", "llama", lambda: lora("all-linear"), {"dtype": torch.float16}),
        case("float32", "llama", lambda: lora("all-linear"), FLOAT32),
        case("rslora", "llama", lambda: lora(use_rslora=True)),
        case("dora", "llama", lambda: lora("all-linear", use_dora=True), FLOAT32),
        case("dora-16-bits", "biased", lambda: lora("all-linear", use_dora=True, use_rslora=True)),
        case("patterns", "llama", lambda: lora(rank_pattern={"1.self_attn.q_proj": 6}, alpha_pattern={"v_proj": 3})),
        case(
            "patterns-in-order",
            "llama",
            lambda: lora(
                alpha_pattern={r"^model\.layers\.0\.self_attn\.q_proj": 2, "1.*v_proj": 3, "v.proj": 5, "v_proj": 9}
            ),
        ),
        case("some-layers", "llama", lambda: lora(layers_to_transform=[1], layers_pattern="layers")),
        case("biases-of-lora", "biased", lambda: lora(bias="lora_only"), needs=NEW),
        case("biases", "biased", lambda: lora(bias="all")),
        case("lora-bias", "biased", lambda: lora(lora_bias=True)),
        case("conv1d", "gpt2", lambda: lora(["c_attn", "c_proj"])),
        case("conv1d-dora", "gpt2", lambda: lora(["c_attn", "c_proj"], use_dora=True), FLOAT32),
        case("convolution", "vit", lambda: lora(["projection"]), FLOAT32),
        case("convolution-dora", "vit", lambda: lora(["projection"], use_dora=True), FLOAT32),
        case("embeddings", "llama", lambda: lora(ENDS)),
        case("embeddings-dora", "llama", lambda: lora(ENDS, use_dora=True), FLOAT32),
        case("embeddings-resized", "llama", lambda: lora(ENDS), MORE),
        case("saved-modules", "llama", lambda: lora(modules_to_save=[*ENDS, "input_layernorm"])),
        case("resized", "llama", lora, MORE),
        case("shrunk", "llama", lambda: lora(["embed_tokens"]), {"vocabulary": VOCABULARY - 5}),
        case("resized-saved", "llama", lambda: lora(modules_to_save=ENDS), MORE),
        case("tokens", "llama", lambda: lora(trainable_token_indices=[70, 3, 100])),
        case("tokens-resized", "llama", lambda: lora(trainable_token_indices=[103, 3]), MORE),
        case(
            "tokens-by-layer",
            "llama",
            lambda: lora(trainable_token_indices={"embed_tokens": [1, 50], "lm_head": [99]}),
        ),
        case("tokens-alone", "tied", lambda: peft.TrainableTokensConfig(token_indices=[5, 90])),
        case("tied", "tied", lora),
        case("tied-resized", "tied", lora, MORE),
        case("tied-tokens", "tied", lambda: lora(trainable_token_indices=[103, 3]), MORE),
        case("tied-head-saved", "tied", lambda: lora(modules_to_save=["lm_head"])),
        case("tied-head-saved-resized", "tied", lambda: lora(modules_to_save=["lm_head"]), MORE),
        case("tied-both-saved", "tied", lambda: lora(modules_to_save=ENDS), MORE),
        case("tied-kept-tied", "tied", lambda: lora(modules_to_save=ENDS[:1], ensure_weight_tying=True), MORE, NEW),
        case("new-head", "llama", lambda: lora(task_type="SEQ_CLS"), CLASSIFIER),
        case("new-head-no-task", "llama", lambda: lora(modules_to_save=["score"]), CLASSIFIER),
        case("t5", "t5", lambda: lora(["q", "wo"], task_type="SEQ_2_SEQ_LM")),
        case("t5-float16", "t5", lambda: lora(["q", "wo"]), {"dtype": torch.float16}),
        case("t5-head-saved", "t5", lambda: lora(["q"], modules_to_save=["lm_head"]), needs=NEW),
        case("bart-resized", "bart", lora, MORE | FLOAT32),
        case("bert-untied", "bert", lambda: lora(["query"], modules_to_save=["word_embeddings"]), needs=NEW),
        case("bert", "bert", lambda: lora(["query", "dense"])),
        case("renamed-keys", "llava", lambda: lora(modules_to_save=["multi_modal_projector"])),
        case("renamed-keys-resized", "llava", lambda: lora(modules_to_save=ENDS), MORE),
        case("experts-by-name", "small_mixtral", lambda: lora("all-linear"), needs=NEW),
        case("experts-and-shared", "small_deepseek_v3", lambda: lora("all-linear"), FLOAT32, NEW),
        case("one-stack", "small_qwen3_moe", lambda: lora(target_parameters=STACKS[1:]), needs=NEW),
        *(
            case(
                kind, f"small_{kind}", lambda: lora(target_parameters=STACKS, alpha_pattern={"down_proj": 2}), {}, NEW
            )
            for kind in ("qwen3_moe", "gpt_oss", "llama4_text")
        ),
    ]
)
FAST_CASES = [
    "lora",
    "odd-sizes",
    "float16",
    "rslora",
    "dora",
    "patterns-in-order",
    "lora-bias",
    "conv1d",
    "convolution",
    "embeddings-resized",
    "saved-modules",
    "tokens",
    "tied",
    "tied-head-saved",
    "new-head",
    "t5",
    "renamed-keys",
    "experts-by-name",
    "gpt_oss",
]


def check_against_peft(base, adapter, reference_base=None, **options):
    dtype = options.get("dtype", torch.bfloat16)
    out = merged_like_peft(base, adapter, *(["--dtype", str(dtype)[6:]] if "dtype" in options else ()))
    model, reference = load(out, dtype=dtype), by_peft(reference_base or base, adapter, **options)
    assert type(model) is type(reference)
    assert_same_bits(model, reference)
    assert "quantization_config" not in (out / "config.json").read_text()
    return model, reference, out


@cases("name", fast=FAST_CASES, slow=[name for name in CASES if name not in FAST_CASES], among=CASES)
def test_the_merge_has_the_same_bits_as_pefts(name):
    kind, config, options, needs = CASES[name]
    require(*needs)
    base = checkpoint(kind)
    model, reference, _ = check_against_peft(base, trained(base, config(), **options), **options)
    before = load(base, dtype=options.get("dtype", torch.bfloat16)).state_dict()
    assert any(key not in before or not each.equal(before[key]) for key, each in model.state_dict().items())
    if kind != "vit":
        batch = {key: torch.arange(1, 9)[None] for key in ["input_ids", *["labels"] * (kind in ("t5", "bart"))]}
        assert model.requires_grad_(False)(**batch).logits.equal(
            reference.requires_grad_(False).eval()(**batch).logits
        )


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu_each_value_is_within_a_step_of_pefts(name, monkeypatch):
    monkeypatch.setattr(lazy, "GPU_BLOCK_VALUES", 1000)
    kind, config, options, needs = CASES[name]
    require(*needs)
    adapter = trained(base := checkpoint(kind), config(), **options)
    on_gpu, nearest = (tensors_in(merge(base, adapter)) for merge in (merged, merged_like_peft))
    torch.testing.assert_close(on_gpu, nearest, rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("kind", ["llava", "tied", "small_mixtral"])
def test_the_result_has_the_keys_of_the_base(kind):
    base = checkpoint(kind)
    assert tensors_in(merged_like_peft(base, trained(base, lora("all-linear")))).keys() == tensors_in(base).keys()


@pytest.mark.parametrize("layout", ["sharded", "bin"])
def test_other_files(layout):
    base = checkpoint("tied", layout)
    adapter = trained(base, lora(), {"safe_serialization": layout != "bin"})
    check_against_peft(base, adapter)


def test_an_adapter_in_16_bits():
    edit_tensors(adapter := trained(checkpoint(), lora(use_dora=True)), lambda t: {k: t[k].bfloat16() for k in t})
    check_against_peft(checkpoint(), adapter)


def test_a_checkpoint_without_its_head_gets_one():
    base = shutil.copytree(checkpoint("gpt2"), Path(scratch(), "bare"))
    tensors = {key.removeprefix("transformer."): each.clone() for key, each in tensors_in(base).items()}
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    check_against_peft(base, trained(str(base), lora(["c_attn"], modules_to_save=["lm_head"])))


@pytest.mark.parametrize("saved_as, task", [("LlamaModel", None), ("LlamaForSequenceClassification", "CAUSAL_LM")])
def test_a_language_model_that_was_trained_on_a_base_without_its_head(saved_as, task):
    """A tied head is the embedding. Any other was random in training, and is lost."""
    adapters = {}
    for kind in ("tied", "llama"):
        load(checkpoint(kind), saved_as).save_pretrained(base := scratch())
        adapters[kind] = base, trained(base, lora(task_type=task), auto="AutoModelForCausalLM")
    assert_same_bits(
        load(merged_like_peft(*adapters["tied"])), by_peft(*adapters["tied"], auto="AutoModelForCausalLM")
    )
    assert "the base has no lm_head.weight" in refusal(*adapters["llama"])


def test_a_head_that_differs_from_its_tied_embedding_stays_apart():
    require("transformers>=5")
    edit_json(
        Path(base := shutil.copytree(checkpoint(), Path(scratch(), "b")), "config.json"), tie_word_embeddings=True
    )
    model, *_ = check_against_peft(base, trained(str(base), lora(["embed_tokens"])))
    assert model.lm_head.weight.equal(tensors_in(base)["lm_head.weight"])


def test_a_lora_that_tied_layers_share_is_added_once():
    """peft adds it twice."""
    require(*NEW)
    base, ids = checkpoint("tied"), torch.arange(8)[None]
    adapter = trained(base, lora(["embed_tokens"], ensure_weight_tying=True), **FLOAT32)
    unmerged = peft.PeftModel.from_pretrained(load(base, **FLOAT32), adapter, torch_device="cpu")
    model = load(merged_like_peft(base, adapter, "--dtype", "float32"), **FLOAT32)
    torch.testing.assert_close(model(ids).logits, unmerged(ids).logits, atol=1e-4, rtol=0)


def test_a_config_with_an_infinity():
    require(*NEW)
    sizes = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "num_hidden_layers": 1}
    tf.Mamba2ForCausalLM(tf.Mamba2Config(vocab_size=VOCABULARY, **sizes)).bfloat16().save_pretrained(base := scratch())
    check_against_peft(base, trained(base, lora(["in_proj"])))


def test_new_tokens_need_no_saved_embeddings_if_all_are_trained():
    config = lora(trainable_token_indices=list(range(VOCABULARY, MORE["vocabulary"])))
    adapter = trained(checkpoint("tied"), config, {"save_embedding_layers": False}, **MORE)
    check_against_peft(checkpoint("tied"), adapter, **MORE)


def test_tensors_that_transformers_splits_are_joined_again():
    require(*NEW)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = tf.AutoModel.from_config(tf.AutoConfig.for_model("nomic_bert", vocab_size=VOCABULARY, **sizes))
    model.bfloat16().save_pretrained(base := scratch())
    assert any("Wqkv" in key for key in tensors_in(base))
    *_, out = check_against_peft(base, trained(base, lora()))
    assert tensors_in(out).keys() == tensors_in(base).keys()


def by_expert(base, names, rank=4):
    """An adapter as transformers 4 gives it: each expert's projections are layers."""
    adapter, tensors = trained(checkpoint(), lora()), {}
    for key, weight in tensors_in(base).items():
        if (path := key.removesuffix(".weight")).endswith(tuple(f".{name}" for name in names)):
            tensors[f"base_model.model.{path}.lora_A.weight"] = 0.1 * torch.randn(rank, weight.shape[1])
            tensors[f"base_model.model.{path}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], rank)
    edit_tensors(adapter, lambda _: tensors)
    edit_json(Path(adapter, "adapter_config.json"), target_modules=names)
    return adapter


@pytest.mark.parametrize(
    ("kind", "names"),
    [("small_mixtral", ["w1", "w2", "w3", "gate"]), ("small_qwen3_moe", ["gate_proj", "up_proj", "down_proj"])],
)
def test_an_adapter_from_when_experts_were_modules(kind, names):
    check_against_peft(checkpoint(kind), adapter := by_expert(checkpoint(kind), names))
    edit_tensors(adapter, lambda t: {key: t[key] for key in t if f"experts.3.{names[0]}" not in key})
    assert f"experts.3.{names[0]}.weight (and 1 more)" in refusal(checkpoint(kind), adapter)


def test_an_adapter_from_before_its_model_was_renamed():
    require(*NEW)
    adapter = trained(base := checkpoint("llava"), lora(r".*language_model.*q_proj"))
    expected = by_peft(base, adapter)
    old = "base_model.model.model.language_model", "base_model.model.language_model.model"
    edit_tensors(adapter, lambda tensors: {key.replace(*old): each for key, each in tensors.items()})
    assert_same_bits(load(merged_like_peft(base, adapter)), expected)


def test_an_older_peft_swaps_lora_a_and_b_of_a_stack():
    require(*NEW)
    base = checkpoint("small_qwen3_moe")
    adapter = trained(base, lora(["q_proj"], target_parameters=STACKS))
    expected, experts = by_peft(base, adapter), 8

    def swapped(tensors):
        for key in [key for key in tensors if "experts" in key and "lora_A" in key]:
            down, up = tensors[key], tensors[other := key.replace("lora_A", "lora_B")]
            tensors[key] = up.unflatten(1, (-1, experts)).permute(2, 1, 0).flatten(0, 1).contiguous()
            tensors[other] = down.unflatten(0, (experts, -1)).permute(2, 1, 0).flatten(1).contiguous()
        return tensors

    edit_tensors(adapter, swapped)
    edit_json(Path(adapter, "adapter_config.json"), peft_version="0.18.1")
    assert_same_bits(load(merged_like_peft(base, adapter)), expected)


@cases(
    "name",
    fast=["awq", "gptq", "fp8", "mixed", "eetq-saved"],
    slow=[
        "awq-channel",
        "gptq-8bit-v2",
        "fp8-tensor",
        "fp8-e8m0-bytes",
        "int4-ordered",
        "int8-packed",
        "float8-block",
    ],
    among=[*(name for name in packers.VARIANTS if name != "mxfp4"), "mixed"],
)
def test_a_published_format_is_decoded(name):
    base = formats.published(name)
    twin = f"{base}/twin"
    check_against_peft(base, trained(twin, lora(["q_proj", "down_proj"], use_dora=name == "awq")), twin)


@cases(
    "name, kind, experts",
    fast=[("mxfp4", "small_gpt_oss", None), ("awq", "small_mixtral", None), ("fp8", "small_llama4_text", None)],
    slow=[
        ("fp8", "small_deepseek_v3", None),
        ("mixed", "small_qwen3_moe", None),
        ("fp8", "small_qwen3_moe", "fused"),
        ("int4", "small_llama4_text", "apart"),
    ],
)
def test_packed_experts_are_decoded(name, kind, experts):
    require(*NEW)
    base = formats.published(name, kind, experts)
    twin = f"{base}/twin"
    check_against_peft(base, trained(twin, lora(["o_proj"], target_parameters=STACKS)), twin)


def test_an_adapter_on_llama_4s_list_of_experts():
    require(*NEW)
    base = formats.published("float8", "small_llama4_text", "apart")
    adapter = by_expert(base, ["experts.3.up_proj"])
    factors, path = tensors_in(adapter), "model.layers.1.feed_forward.experts"
    down, up = (factors[f"base_model.model.{path}.3.up_proj.lora_{name}.weight"] for name in "AB")
    expected = load(f"{base}/twin").get_parameter(f"{path}.gate_up_proj").detach()
    expected[3].chunk(2, dim=1)[1].add_((up @ down * (7 / 4)).T)
    assert load(merged_like_peft(base, adapter)).get_parameter(f"{path}.gate_up_proj").equal(expected)


def test_layers_that_transformers_ignores_are_decoded_and_kept():
    """DeepSeek-V3's checkpoint has one more layer, for speculative decoding."""
    full = formats.published("fp8")
    edit_json(Path(base := formats.edited(full), "config.json"), num_hidden_layers=1)
    adapter = trained(f"{full}/twin", lora(layers_to_transform=[0]))
    key = "model.layers.1.mlp.up_proj.weight"
    assert tensors_in(merged_like_peft(base, adapter))[key].equal(tensors_in(f"{full}/twin")[key].bfloat16())


@cases(
    "kind, settings",
    fast=[("odd", {"double": True, "quant_type": "fp4", "storage": "uint8"}), ("llama", {"bits": 8})],
    slow=[("llama", {}), ("gpt2", {"storage": "uint8"})],
)
def test_bitsandbytes_is_decoded(kind, settings):
    require("bitsandbytes>=0.49", "transformers>=4.57")
    import bitsandbytes as bnb

    quantized, twin = jobs.load(checkpoint(kind), **settings), load(checkpoint(kind))
    quantized.save_pretrained(base := scratch())
    for path, layer in quantized.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt):
            if state := getattr(layer, "quant_state", None):  # As one row, for the reason that `through_nf4` gives.
                state.shape = torch.Size([1, state.shape.numel()])
            matrix = peft.utils.integrations.dequantize_module_weight(layer).view(layer.out_features, -1)
            twin.get_submodule(path).weight.data.copy_(matrix.T if kind == "gpt2" else matrix)
    twin.save_pretrained(decoded := scratch())
    check_against_peft(base, trained(decoded, lora("all-linear")), decoded)


def test_remote_code_is_copied():
    options = {"auto": "AutoModelForCausalLM", "trust_remote_code": True}
    adapter = trained(checkpoint("remote"), lora(["q_proj"]), **options)
    config = shutil.copytree(checkpoint("remote"), base := Path(scratch(), "own")) / "config.json"
    classes = json.loads(config.read_text())["auto_map"] | {"AutoModelForSequenceClassification": "own.Absent"}
    edit_json(config, auto_map=classes)
    with pytest.raises(SystemExit, match="--trust-remote-code"):
        merged_like_peft(base, adapter)
    assert_same_bits(
        load(merged_like_peft(base, adapter, "--trust-remote-code"), **options), by_peft(base, adapter, **options)
    )


def test_the_released_adapters_merge():
    folder = Path(__file__).parents[2] / "released/a9bdec3"
    require("bitsandbytes>=0.49")
    results = [
        tensors_in(merged_like_peft(folder / "base", folder / f"{each}/checkpoint-2")) for each in ("zero3", "fsdp2")
    ]
    assert results[0].keys() == results[1].keys()
    assert all(each.is_floating_point() and each.isfinite().all() for each in results[0].values())


def test_shards_and_their_index():
    base = checkpoint()
    out = merged_like_peft(base, adapter := trained(base, lora()), "--shard-size", 30_000 / 2**30)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) == len(list(out.glob("*.safetensors"))) > 4
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in tensors_in(out).values())
    assert_same_bits(load(out), by_peft(base, adapter))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "auto", "targets"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", "all-linear"),
        ("distilbert/distilgpt2", "AutoModelForCausalLM", ["c_attn", "c_fc", "wpe"]),
    ],
)
def test_a_model_from_the_hub(monkeypatch, name, auto, targets):
    monkeypatch.undo()
    options = {"auto": auto, "dtype": "auto"}
    adapter = trained(name, lora(targets, r=16, use_dora="gpt2" in name), **options)
    out = merged_like_peft(name, adapter)
    assert_same_bits(load(out, **options), by_peft(name, adapter, **options))
    ours, theirs = (tf.AutoTokenizer.from_pretrained(each) for each in (out, name))
    assert (ours("A merge.").input_ids, ours.chat_template) == (theirs("A merge.").input_ids, theirs.chat_template)
