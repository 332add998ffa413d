"""`quantshard plan` chooses between gathering experts and sending tokens as the engine does, and counts the bytes."""

import contextlib
import itertools
import json
from pathlib import Path

import pytest
from torch.utils._pytree import tree_leaves

from benchmarks import checkpoints, setups
from benchmarks.plan import planned
from quantshard.cli import main
from quantshard.cli.plan.planner import Planner
from quantshard.cli.plan.setup import DEFAULTS, Cluster, Job, Quantization, Setup, Zero3Config
from tests.support import dispatching, experts, jobs
from tests.support.cases import cases
from tests.support.ranks import require
from tests.support.traffic import Collectives

FP8 = "fp8", "deepseek_v3"


class Received(Collectives):
    """Also counts the bytes of the rows that all-to-alls return."""

    rows = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        if "all_to_all_single" in operator.name():
            self.rows += sum(each.nbytes for each in tree_leaves(result))
        return result


def received_in_a_step(path, engine, length):
    """Whether tokens were sent, and this rank's bytes of weights and of tokens, of which half come from the other."""

    def build():
        jobs.enable_checkpointing(model := experts.load(path), "plain")
        return experts.adapted(model, r=1, target_modules=["o_proj"])

    with contextlib.ExitStack() as stack:
        job = dispatching.Job(stack, engine, build)
        job.step([jobs.batch(length=length)])
        with Received() as seen:
            job.step([jobs.batch(length=length)])
    return sum(seen.gathers) / 2, seen.rows / 2


@cases("engine, length", fast=[("zero3", 16)], slow=[("fsdp2", 16), ("fsdp2", 256)])
def test_the_way_and_the_bytes_are_those_of_real_ranks(engine, length):
    measured = dispatching.run(received_in_a_step, FP8, engine, length)
    job = DEFAULTS | {"lora_rank": 1, "lora_targets": "o_proj", "seq_len": length}
    setup = Setup(
        Quantization(8, False, "uint8", "float32", False), Cluster(engine, 2, 2, 80), Job(**job, zero3=Zero3Config())
    )
    weights, tokens = Planner(experts.source(*FP8), None, False, False).received_bytes(setup).values()
    assert bool(tokens) == (length == 16)
    assert [sum(each) / 2 for each in zip(*measured, strict=True)] == pytest.approx([weights, tokens], rel=0.1)


@pytest.fixture
def plan(tmp_path, capsys):
    def run(*options):
        require("transformers>=5.23")
        checkpoints.write_config("gpt-oss-20b", tmp_path)
        main(["plan", str(tmp_path), "--gpus", "8", "--lora-targets", "attention", *options])
        return capsys.readouterr().out

    return run


def test_sending_tokens_saves_the_experts_traffic_and_costs_a_copy_of_the_scales(plan):
    sending, gathering = (
        json.loads(plan("--json", "--engine", "fsdp2", *more))["step"] for more in ([], ["--gather-experts"])
    )
    assert sending["experts"]["sends_tokens"] and not gathering["experts"]["sends_tokens"]
    assert 1.03 < sending["parts_gib"]["share"] / gathering["parts_gib"]["share"] < 1.2
    saved = gathering["received_gib"]["weights"] - sending["received_gib"]["weights"]
    assert saved == pytest.approx(sending["experts"]["gathering_gib"], abs=0.02)


@cases(
    "options, line",
    fast=[("--engine fsdp1", "Experts are gathered, because FSDP1")],
    slow=[
        ("--seq-len 512", "Experts stay on their ranks. Gathering them would move 16."),
        ("--seq-len 32768", "Experts are gathered. Sending tokens to them would move"),
        ("--gpus 33", "more ranks than experts"),
    ],
)
def test_the_text_says_which_way_and_why(plan, options, line):
    assert line in plan(*options.split())


MEASURED = {
    "deepseek-v3": "--gpus 16",
    "deepseek-v4-flash": "--gpus 4",
    "deepseek-v4-pro": "--gpus 16",
    "kimi-k2": "--gpus 16",
    "gpt-oss-120b": "--gpus 8",
    "qwen3-235b": "--gpus 8 --quantize-experts --storage uint8",
    "mixtral-8x7b": "--gpus 8 --quantize-experts --storage uint8",
}


@cases(
    "model, engine",
    fast=[("mixtral-8x7b", "zero3")],
    slow=[("deepseek-v3", "fsdp2"), ("gpt-oss-120b", "zero3"), ("deepseek-v4-flash", "fsdp2")],
    among=itertools.product(MEASURED, ["zero3", "fsdp2"]),
)
def test_each_way_is_within_a_tenth_of_the_published_peak(tmp_path, model, engine):
    require("transformers>=5.27")
    figures = json.loads(Path(setups.__file__).with_name("results.json").read_text())[f"{model}/{engine}"]
    checkpoints.write(model, tmp_path)
    for way, option in {"sending": "", "gathering": "--gather-experts"}.items():
        if (model, way) == ("deepseek-v4-pro", "gathering"):  # That does not fit.
            continue
        setup = setups.Setup(model, f"{MEASURED[model]} --engine {engine} --lora-targets attention {option}")
        assert planned(tmp_path, setup) == pytest.approx(figures[f"{way}/2048/400/step_peak"], rel=0.1)
