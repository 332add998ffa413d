"""`quantshard plan --write-config`. tests/trainers/test_trl_planned.py runs the commands."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import setups
from quantshard.cli import main
from quantshard.cli.plan import deepspeed_config
from quantshard.cli.plan.setup import Zero3Config
from tests.support import commands
from tests.support.cases import cases
from tests.support.plans import LLAMA, MIXTRAL, planned_for, saved
from tests.support.ranks import ROOT, require

CONFIG = Path("engine.json")
AWQ = LLAMA | {"quantization_config": setups.CONFIGS["qwen2.5-32b-awq"]["quantization_config"]}


@pytest.fixture
def launch(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(options="", model=LLAMA):
        words = f"--gpus 2 --seq-len 64 --write-config {CONFIG} {options}".split()
        return planned_for(capsys, model, *words)["launch"]

    return run


def test_the_written_config_is_the_one_that_was_planned_and_the_example(launch):
    launch()
    assert deepspeed_config.read(CONFIG) == (Zero3Config(), None)
    assert CONFIG.read_text() == (ROOT / "examples/zero3.json").read_text()
    assert launch()["arguments"], "the same config may be written twice"


@pytest.mark.parametrize("make", [lambda: CONFIG.write_text("mine"), CONFIG.mkdir, lambda: CONFIG.symlink_to("gone")])
def test_nothing_is_overwritten(launch, make):
    make()
    with pytest.raises(SystemExit, match="exists and is not this config"):
        launch()
    assert os.listdir() == [CONFIG.name]
    assert not CONFIG.is_file() or CONFIG.read_text() == "mine"


@pytest.mark.parametrize(
    "options, message",
    [
        ("--engine fsdp1", "needs --engine zero3 or fsdp2"),
        ("--deepspeed mine.json", "leave out --write-config"),
        ("--write-config nowhere/engine.json", "is not a folder"),
        ("--lora-targets vproj", "names vproj"),
    ],
)
def test_a_refused_plan_writes_nothing(launch, options, message):
    with pytest.raises(SystemExit, match=message):
        launch(options)
    assert not os.listdir()


def parsed_by_trl(entry):
    sft = pytest.importorskip("trl.scripts.sft")
    pytest.importorskip("trl.cli")
    words = entry["arguments"][entry["arguments"].index("sft") + 1 :]
    options, rest = sft.make_parser().parse_known_args(words)
    return vars(options) | {"launcher": " ".join(rest), "run": " ".join(entry["arguments"][2 : -len(words) - 2])}


@cases(
    "model, options, expected",
    fast=[
        (
            LLAMA,
            "--gpus 16 --double-quant --lora-rank 4 --lora-dropout 0.1 --lora-targets attention --batch-size 3 "
            "--no-checkpointing --trust-remote-code --dataset=-x",
            {
                "launcher": "--nproc_per_node 8 --nnodes 2 --rdzv_backend c10d --rdzv_endpoint FIRST_NODE:29500",
                "deepspeed": CONFIG.name,
                "load_in_4bit": True,
                "use_bnb_nested_quant": True,
                "bnb_4bit_quant_storage": "uint8",
                "lora_r": 4,
                "lora_alpha": 8,
                "lora_dropout": 0.1,
                "lora_target_modules": ["k_proj", "o_proj", "q_proj", "v_proj"],
                "max_length": 64,
                "per_device_train_batch_size": 3,
                "gradient_checkpointing": False,
                "trust_remote_code": True,
                "dataset_name": "-x",
            },
        ),
    ],
    slow=[
        (
            LLAMA,
            "--bits 8 --dtype float16",
            {"load_in_8bit": True, "load_in_4bit": False, "fp16": True, "bf16": False},
        ),
        (
            AWQ,
            "--engine fsdp2 --activation-offloading --seq-len 16384",
            {"load_in_4bit": False, "fsdp_config": CONFIG.name, "activation_offloading": True},
        ),
        (
            MIXTRAL,
            "--quantize-experts --gather-experts --lora-dropout 0.05 --lora-targets all-linear,experts.down_proj",
            {
                "run": "--strict --quantize-experts --skip expert_parallel",
                "lora_target_modules": ["all-linear"],
                "lora_target_parameters": ["experts.down_proj"],
            },
        ),
    ],
)
def test_trl_reads_the_command_as_the_planned_job(launch, model, options, expected):
    require("transformers>=5.27")
    parsed = parsed_by_trl(launch(options, model))
    assert {name: parsed[name] for name in expected} == expected


def test_a_shell_passes_on_a_users_text_unchanged(capsys, tmp_path):
    dataset = 'it\'s $(touch made) `touch made`; "a" \\\n*'
    options = "--gpus", 2, "--seq-len", 8, "--write-config", tmp_path / "a b.json", "--dataset", dataset
    entry = planned_for(capsys, LLAMA, *options)["launch"]
    echo = shlex.join([sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"])
    printed = subprocess.check_output(["sh", "-c", f"{echo} {entry['command']}"], cwd=tmp_path)
    assert json.loads(printed) == entry["arguments"]
    assert dataset in entry["arguments"]
    assert os.listdir(tmp_path) == ["a b.json"]


@cases(
    "model, options, reason",
    fast=[(LLAMA, "--loss full", "always uses the chunked loss")],
    slow=[
        (LLAMA, "--eetq", "only with bitsandbytes"),
        (LLAMA, "--gpus 12", "not a multiple of --gpus-per-node"),
        (LLAMA, "--engine fsdp2 --lora-dtype float32", "keeps this adapter in bfloat16"),
        (LLAMA, "--lora-targets q_proj,lm_head", "an adapter on the head"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "", "only causal language models"),
    ],
)
def test_a_job_that_trl_cannot_run_gets_its_config_and_no_command(launch, model, options, reason):
    require("transformers>=5")
    entry = launch(options, model)
    assert reason in entry["obstacle"]
    assert entry["command"] is None
    assert CONFIG.exists()


def test_a_users_own_config_gets_a_command_too(capsys):
    path = saved({"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": 2}, "mine.json")
    line = ["plan", str(saved(LLAMA)), "--gpus", "2", "--seq-len", "8", "--deepspeed", str(path)]
    main(line)
    assert f"--deepspeed {path}" in capsys.readouterr().out
    main([*line, "--batch-size", "3"])
    assert "the config has its own train_micro_batch_size_per_gpu" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"gradient_accumulation_steps": 4}, "gradient_accumulation_steps"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}, "optimizer.params.lr"),
    ],
)
def test_a_config_that_trainer_would_refuse_gets_no_command(capsys, settings, key):
    path = saved({"zero_optimization": {"stage": 3}, "gradient_clipping": 1.0, **settings}, "mine.json")
    entry = planned_for(capsys, LLAMA, "--gpus", 2, "--seq-len", 8, "--deepspeed", path)["launch"]
    assert f"its own {key}." in entry["obstacle"] and entry["command"] is None


@cases("arguments", fast=[lambda: ["status", "--json"]], slow=[lambda: ["plan", saved(LLAMA), "--gpus", "2"]])
def test_a_reader_that_leaves_causes_no_traceback(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "quantshard", *arguments()]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, env=commands.environment(), check=False)
    os.close(writing)
    assert result.returncode == 141
    assert b"BrokenPipeError" not in result.stderr
