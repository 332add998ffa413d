"""`quantshard plan`: the peak of a step, and the changes that make a job fit."""

import functools
import json
import re
import sys
from pathlib import Path

import pytest

from benchmarks import checkpoints, setups
from benchmarks.plan import planned
from quantshard.cli import main
from tests.support import formats
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.plans import LLAMA, MIXTRAL, parts, planned_for, saved
from tests.support.ranks import ROOT, require, scratch

HUGE_BATCH = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": 10**9}
AUTOTP = {"zero_optimization": {"stage": 3}, "tensor_parallel": {"autotp_size": 2}}


def zero3(**settings):
    return saved({"zero_optimization": {"stage": 3, **settings}}, "zero3.json")


@pytest.fixture
def plan(capsys):
    return functools.partial(planned_for, capsys)


@cases(
    "name",
    fast=["8b-trainer", "gemma-fsdp2", "8b-ulysses"],
    slow=[
        "8b-fsdp2-offloaded",
        "gptq-ring",
        "70b-long",
        "8b-fsdp1",
        "8b-offloaded",
        "fp8-trainer",
        "gemma-8-bits",
        "gpt-oss-20b",
        "qwen3-30b",
    ],
    among=setups.ALL,
)
def test_the_published_estimates_are_current_and_within_a_tenth_of_the_measured_peak(monkeypatch, name):
    require("transformers>=5.27")
    monkeypatch.chdir(ROOT)
    figures, setup = json.loads(Path("benchmarks/results.json").read_text())[f"plan/{name}"], setups.ALL[name]
    checkpoints.write_config(setup.shape, folder := Path(scratch()))
    estimate = planned(folder, setup)
    assert estimate == pytest.approx(figures["step_peak"], rel=0.1)
    assert estimate == pytest.approx(figures["planned"], rel=0.01)


def test_without_seq_len_the_default_length_decides_the_fit(plan):
    planned = plan(LLAMA, "--gpus", 1, "--gpu-memory", 2.8, "--loss", "full")
    assert planned["step"]["seq_len"] == 2048
    assert planned["patched"]["gpu_peak_gib"] < 1
    assert planned["patched"]["fits"] is False
    assert plan(LLAMA | {"max_position_embeddings": 512}, "--gpus", 1, "--batch-size", 2)["step"]["seq_len"] == 512


def test_a_step_that_cannot_be_traced_is_never_said_to_fit(plan, capsys):
    vit = saved({"model_type": "vit", "num_hidden_layers": 1})
    column = plan(vit, "--gpus", 2)["patched"]
    assert column["gpu_held_gib"] > 0
    assert [column[key] for key in ("fits", "fewest_gpus", "step_peak_gib")] == [None] * 3
    assert plan(vit, "--gpus", 2, "--gpu-memory", 1)["patched"]["fits"] is False
    main(["plan", str(vit), "--gpus", "2"])
    assert re.search("Fits +unknown +unknown", capsys.readouterr().out)
    with pytest.raises(SystemExit, match="cannot follow a step"):
        plan(vit, "--gpus", 2, "--seq-len", 8)


def test_without_peft_the_step_is_unknown(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)  # Python then finds no such module.
    planned = plan(LLAMA, "--gpus", 2)
    assert planned["patched"]["fits"] is None
    assert "needs peft" in planned["notes"][0]


def test_a_job_fits_only_with_a_tenth_of_the_memory_to_spare(plan):
    options = "--gpus", 2, "--seq-len", 8, "--lora-rank", 4, "--lora-targets", "q_proj"
    peak = plan(LLAMA, *options)["patched"]["step_peak_gib"]
    fits = [plan(LLAMA, *options, "--gpu-memory", peak / part)["patched"]["fits"] for part in (0.89, 0.91)]
    assert fits == [True, False]


@pytest.mark.parametrize("more, itemsize", [("", 2), ("--lora-dtype float32", 4), ("--dtype float16", 4)])
def test_under_fsdp_the_adapter_has_trls_dtype_unless_one_is_given(plan, more, itemsize):
    options = "--gpus", 1, "--engine", "fsdp1", "--seq-len", 8, "--lora-rank", 512, *more.split()
    size = 4 * 512 * (4 * 4096 + 3 * 6144) * itemsize
    assert parts(plan(LLAMA, *options))["adapter_and_optimizer"] == pytest.approx(4 * size / 2**30, abs=0.01)


def test_the_loads_figures_agree_with_the_steps(plan):
    def held(model, *options):
        planned = plan(model, "--seq-len", 8, *options)
        return planned["patched"]["gpu_held_gib"], parts(planned)["share"], planned["patched"]["host_per_node_gib"]

    usual, _, host = held(LLAMA, "--gpus", 2)
    on_gpu, shard, _ = held(LLAMA, "--gpus", 2, "--deepspeed", zero3(zero_hpz_partition_size=2))
    assert on_gpu - usual == pytest.approx(shard / 2, abs=0.02)
    on_gpu, _, more = held(LLAMA, "--gpus", 2, "--deepspeed", zero3(offload_param={"device": "cpu"}))
    assert more - host == pytest.approx(2 * (usual - on_gpu), abs=0.03)
    assert on_gpu < 0.1
    require("transformers>=5", "torch>=2.8")
    on_gpu, shard, _ = held(MIXTRAL, "--gpus", 16, "--engine", "fsdp2", "--lora-targets", "attention")
    assert on_gpu == shard


def test_layers_that_a_checkpoint_leaves_in_16_bits_are_counted_so(plan):
    def held(**settings):
        return plan(LLAMA | {"quantization_config": settings}, "--gpus", 1, "--seq-len", 8)["patched"]["gpu_held_gib"]

    mlp, bnb = 4 * 3 * 2048 * 4096 / 2**30, {"quant_method": "bitsandbytes", "load_in_4bit": True}
    more = held(**bnb, llm_int8_skip_modules=["lm_head", "gate_proj", "up_proj", "down_proj"]) - held(**bnb)
    assert more == pytest.approx(mlp * (16 - 4.5) / 8, abs=0.01)
    require("transformers>=5")
    more = held(quant_method="gptq", bits=4, dynamic={"-:.*mlp.*": {}}) - held(quant_method="gptq", bits=4)
    assert more == pytest.approx(mlp * (16 - 4.2) / 8, abs=0.01)


def test_fits_and_fewest_gpus_go_by_the_steps_peak(plan):
    options = "--gpus", 1, "--gpu-memory", 3.1, "--loss", "full"
    planned = plan(LLAMA, *options, "--seq-len", 2560)
    assert sum(parts(planned).values()) == pytest.approx(planned["patched"]["step_peak_gib"], abs=0.04)
    assert not planned["patched"]["fits"]
    fewest = planned["patched"]["fewest_gpus"]
    fits = [plan(LLAMA, *options, "--seq-len", 2560, "--gpus", n)["patched"]["fits"] for n in (fewest - 1, fewest)]
    assert fits == [False, True]


@pytest.mark.slow
def test_with_hpz_the_fewest_gpus_is_a_multiple_of_the_group_size(plan):
    options = "--gpus", 3, "--seq-len", 256, "--deepspeed", zero3(zero_hpz_partition_size=3), "--lora-rank", 512
    options += "--loss", "full", "--storage", "bfloat16"
    memory = plan(LLAMA, *options, "--gpus", 6)["patched"]["step_peak_gib"] - 0.02
    assert plan(LLAMA, *options, "--gpu-memory", memory / 0.9)["patched"]["fewest_gpus"] == 9


def test_a_classifier(plan):
    planned = plan(
        LLAMA | {"architectures": ["LlamaForSequenceClassification"]},
        "--gpus",
        2,
        "--seq-len",
        2048,
        "--batch-size",
        2,
    )
    assert parts(planned)["activations"] > parts(planned)["logits"] == 0


def test_the_text_lists_the_peaks_parts_and_a_change_that_fits(capsys):
    main(["plan", str(saved(LLAMA)), "--gpus", "2", "--gpu-memory", "4.4", "--seq-len", "8192", "--loss", "full"])
    text = capsys.readouterr().out
    assert all(each in text for each in ("Gathered layers", "Logits", "CUDA context", "--seq-len 4096"))
    assert "not counted" not in text


def test_each_option_changes_its_own_part_of_the_peak(plan):
    options = "--gpus", 2, "--seq-len", 4096, "--loss", "full"
    usual = parts(plan(LLAMA, *options))
    assert usual["logits"] == pytest.approx(3 * 4096 * 32000 * 4 / 2**30, rel=0.03)
    assert parts(plan(LLAMA, *options, "--batch-size", 2))["logits"] == pytest.approx(2 * usual["logits"], rel=0.02)
    assert parts(plan(LLAMA, *options, "--no-checkpointing"))["activations"] > 8 * usual["activations"]
    wide = parts(plan(LLAMA, *options, "--lora-rank", 512))["adapter_and_optimizer"]
    elements = 4 * 512 * (4 * 4096 + 3 * 6144)
    assert wide == pytest.approx(16 * elements / 2 / 2**30, abs=0.01)
    narrow = parts(plan(LLAMA, *options, "--lora-rank", 512, "--lora-targets", "q_proj,v_proj"))
    assert narrow["adapter_and_optimizer"] == pytest.approx(wide * 2 * 4096 / (4 * 4096 + 3 * 6144), abs=0.01)


def test_a_deepspeed_config_as_people_write_it(plan):
    path = zero3(stage3_max_live_parameters=1e6, max_reuse_distance="0", reduce_bucket_size="auto", offload_param={})
    fields = json.loads(path.read_text()) | {"train_micro_batch_size_per_gpu": 3}
    path.write_text(json.dumps(fields, indent=1), encoding="utf-8-sig", newline="\r\n")
    lean, usual = (plan(LLAMA, "--gpus", 2, "--seq-len", 1024, *more) for more in (["--deepspeed", path], []))
    settings = lean["step"]["zero3"]
    assert (settings["stage3_max_live_parameters"], settings["stage3_max_reuse_distance"]) == (10**6, 0)
    assert (lean["step"]["batch_size"], settings["offload_param"]) == (3, False)
    assert parts(lean)["gathered_layers"] < parts(usual)["gathered_layers"]


@cases(
    "model, options, expected",
    fast=[(LLAMA, "--gpus 2 --gpu-memory 4.4 --seq-len 4096 --no-checkpointing --engine fsdp1", "--checkpointing")],
    slow=[
        (MIXTRAL, "--gpus 1 --bits 8 --gpu-memory 2.9 --seq-len 256", "--quantize-experts"),
        (LLAMA, "--gpus 2 --gpu-memory 6.7 --seq-len 2048 --batch-size 8", "--batch-size 5"),
    ],
    rest=[
        (
            LLAMA | {"quantization_config": setups.CONFIGS["qwen3-14b-fp8"]["quantization_config"]},
            "--gpus 1 --gpu-memory 2.2 --seq-len 512",
            "--gpus",
        )
    ],
)
def test_every_suggested_change_is_accepted_and_fits(plan, model, options, expected):
    require("transformers>=5", "peft>=0.19")
    folder, options = saved(model), f"{options} --loss full"
    changes = plan(folder, *options.split())["changes_that_fit"]
    assert any(expected in change["text"] for change in changes), changes
    for change in changes:
        auto = dict.fromkeys(
            ["reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"], "auto"
        )
        config = ["--deepspeed", zero3(**auto, **change["deepspeed"])] if change["deepspeed"] else []
        again = plan(folder, *options.split(), *change["arguments"], *config)
        assert again["patched"]["fits"], change
        assert again["patched"]["step_peak_gib"] == change["step_peak_gib"]


@cases(
    "name, kind",
    fast=[("mxfp4", "small_gpt_oss"), ("int4", "small_llama4_text"), ("fp8", "small_deepseek_v3")],
    slow=[("awq", "small_mixtral"), ("gptq", "biased")],
)
def test_published_formats_with_adapters_on_their_experts(plan, name, kind):
    require("peft>=0.19")
    targets = "all-linear" + ",experts.gate_up_proj,experts.down_proj" * kind.startswith("small")
    planned = plan(formats.published(name, kind), "--gpus", 2, "--seq-len", 2**14, "--lora-targets", targets)
    assert planned["patched"]["fits"]
    assert parts(planned)["activations"] > 0
    assert "format" in planned


def test_a_type_that_transformers_lacks_is_planned_by_its_class(plan):
    require("transformers>=5")
    fields = json.loads(Path(checkpoint("small_deepseek_v3"), "config.json").read_text())
    kimi = fields | {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    assert plan(kimi, "--gpus", 2)["parameters"] == plan(fields, "--gpus", 2)["parameters"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: ["--deepspeed", zero3(use_all_reduce_for_fetch_params=True)], "would corrupt packed weights"),
        (lambda: ["--deepspeed", saved(AUTOTP, "zero3.json")], "has tensor_parallel"),
        (lambda: ["--deepspeed", zero3(stage="3")], '"stage": 3'),
        (lambda: ["--deepspeed", zero3(offload_param={"device": "None"})], '"none", "cpu" or "nvme"'),
        (lambda: ["--deepspeed", zero3(stage3_max_live_parameters=-1)], "must be a number from 0"),
        (lambda: ["--deepspeed", saved(HUGE_BATCH, "zero3.json")], "from 0 to 65,536"),
        (lambda: ["--seq-len", 8, "--lora-targets", "q_proj, vproj"], "names vproj"),
        (lambda: ["--seq-len", 8, "--lora-targets", "mlp"], "peft refuses this adapter"),
        (lambda: ["--seq-len", 8, "--deepspeed", zero3(zero_hpz_partition_size=8)], "a multiple of"),
        (lambda: ["--seq-len", 8, "--deepspeed", "nowhere.json"], "cannot read nowhere.json"),
        (lambda: ["--seq-len", 8, "--deepspeed", zero3(stage=2)], '"stage": 3'),
        (lambda: ["--seq-len", 8, "--deepspeed", zero3(zero_quantized_weights=True)], "zero_quantized_weights"),
        (lambda: ["--seq-len", 8, "--deepspeed", zero3(reduce_bucket_size="large")], "reduce_bucket_size must be a"),
        (lambda: ["--seq-len", 8, "--deepspeed", zero3(), "--engine", "fsdp2"], "needs --engine zero3"),
    ],
)
def test_bad_input_gets_one_line(plan, options, message):
    with pytest.raises(SystemExit, match=message) as exit_info:
        plan(LLAMA, "--gpus", 2, *options())
    assert "\n" not in exit_info.value.code


def test_a_misspelt_limit_is_refused_as_deepspeed_refuses_it(plan):
    require("deepspeed")
    with pytest.raises(SystemExit, match=r"DeepSpeed refuses .*stage3_max_live_params"):
        plan(LLAMA, "--gpus", 2, "--deepspeed", zero3(stage3_max_live_params=0))


def test_what_training_refuses_is_refused(plan):
    require("transformers>=5", "peft>=0.19")
    with pytest.raises(SystemExit, match="FSDP1 cannot train adapters on experts"):
        plan(MIXTRAL, "--gpus", 2, "--seq-len", 8, "--engine", "fsdp1", "--quantize-experts")
