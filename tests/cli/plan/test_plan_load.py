"""`quantshard plan`: the size of a loaded model, against real loads and the measured runs."""

import json
from pathlib import Path

import pytest
import transformers as tf
from parameterized import parameterized

from quantshard.cli import main
from tests.support import formats, jobs, memory
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ROOT, ranks, require, scratch


def plan(capsys, *arguments):
    main(["plan", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def llama_7b():
    folder = scratch()
    tf.LlamaConfig().save_pretrained(folder)
    return folder


@cases(
    "run, gpus, engine",
    fast=[("zero3", 4, "zero3"), ("fsdp1-bfloat16", 4, "fsdp1"), ("fsdp2-bfloat16", 4, "fsdp2")],
    slow=[("ranks-1", 1, "zero3"), ("ranks-8", 8, "zero3")],
)
def test_the_plan_is_within_a_tenth_of_the_measured_runs(capsys, llama_7b, run, gpus, engine):
    results = json.loads((ROOT / "benchmarks/results.json").read_text())
    planned = plan(capsys, llama_7b, "--gpus", gpus, "--engine", engine)
    for way in ("stock", "patched"):
        measured = results[f"{run}/{way}"]
        peak = max(measured["load_peak"], measured["engine_peak"])
        assert planned[way]["gpu_peak_gib"] == pytest.approx(peak, rel=0.1)
        assert planned[way]["gpu_held_gib"] == pytest.approx(measured["engine_held"], rel=0.1)


def footprint(path, bits=4, double=False, experts=False, eetq=False):
    """In bytes, since the command's hundredths of a GiB are too coarse for a tiny model."""
    from quantshard.cli.inputs import empty_model
    from quantshard.cli.plan.footprint import measure
    from quantshard.cli.plan.setup import Quantization

    config = tf.AutoConfig.from_pretrained(path)
    chosen = Quantization(bits, double, "bfloat16", "bfloat16", experts)
    model = measure(empty_model.build(config, path), getattr(config, "quantization_config", {}), {}, chosen, eetq)
    return model.packed + model.scales + model.floats


def loaded_size(path, **settings):
    return memory.model_bytes(jobs.load(path, **settings))


@parameterized.expand([("deep", 4, False), ("deep", 4, True), ("deep", 8, False), ("mixtral", 4, False)])
def test_the_footprint_is_that_of_a_real_load(kind, bits, double):
    require("transformers>=5")
    size = ranks("stock").run(loaded_size, checkpoint(kind), bits=bits, double=double)[0]
    assert footprint(checkpoint(kind), bits, double) == pytest.approx(size, rel=0.03)


@pytest.mark.parametrize("skipped", [["lm_head", "mlp"], ["model.layers.1", "q_proj"]])
def test_the_footprint_leaves_out_the_layers_that_a_checkpoint_skipped(skipped):
    require("bitsandbytes>=0.49", "transformers>=4.57")
    jobs.load(checkpoint("deep"), skip=skipped, storage="uint8").save_pretrained(path := scratch())
    assert footprint(path) == pytest.approx(Path(path, "model.safetensors").stat().st_size, rel=0.01)


@cases("name", fast=["mixed"], slow=["awq", "gptq", "fp8", "eetq"], among=formats.FORMATS)
def test_the_plan_for_a_published_format_has_its_stored_bytes(capsys, name):
    path = formats.published(name, "deep")
    assert footprint(path, eetq=name == "eetq") == pytest.approx(formats.stored_bytes(path), rel=0.002)
    planned = plan(capsys, path, "--gpus", 2, "--engine", "fsdp2", *["--eetq"] * (name == "eetq"))
    assert planned["bits"] == (8 if name in ("fp8", "eetq") else 4)
    assert planned["format"] == ("compressed-tensors" if name in ("int4", "mixed") else name.upper())


@pytest.mark.parametrize(
    ("name", "kind"), [("fp8-128", "mixtral"), ("mxfp4", "wide_gpt_oss"), ("int4", "qwen3_moe"), ("eetq", "mixtral")]
)
def test_the_plan_counts_packed_experts(name, kind):
    path, is_made = formats.published(name, kind), name == "eetq"
    assert footprint(path, experts=is_made, eetq=is_made) == pytest.approx(formats.stored_bytes(path), rel=0.005)


@pytest.mark.slow
def test_the_plan_quantizes_experts_of_any_size(capsys):
    require("transformers>=5")
    Path(folder := scratch(), "config.json").write_text('{"model_type": "deepseek_v3"}')
    planned = plan(capsys, folder, "--gpus", 16, "--quantize-experts")
    assert planned["patched"]["gpu_held_gib"] == pytest.approx(671e9 * 4.5 / 8 / 16 / 2**30, rel=0.02)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (None, [], "has no config.json"),
        ("{", [], "is not JSON"),
        ('{"model_type": "nonesuch"}', [], "cannot read the config"),
        ('{"model_type": "llama", "intermediate_size": -4}', [], "config of"),
        ('{"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}', [], "only 4-bit bitsandbytes,"),
        ('{"model_type": "llama", "quantization_config": {"quant_method": "gptq", "bits": 3}}', [], "3-bit GPTQ"),
        ('{"model_type": "llama"}', ["--bits", "8", "--engine", "fsdp2"], "cannot shard 8-bit"),
        ('{"model_type": "mixtral"}', ["--quantize-experts", "--bits", "8"], "needs --bits 4"),
        ('{"model_type": "llama"}', ["--gpus", "0"], "1 or more"),
        ('{"model_type": "llama"}', ["--gpu-memory", "nan"], "size in GiB"),
        ('{"model_type": "llama"}', ["--gpu-memory", "1e300"], "up to 65,536"),
        *(
            ('{"model_type": "llama"}', [f"--{name}", "1000000000"], "1 or more, up to")
            for name in ("gpus", "gpus-per-node", "seq-len", "batch-size", "lora-rank")
        ),
    ],
)
def test_bad_input_gets_one_line(capsys, config, options, message):
    if "--quantize-experts" in options:
        require("transformers>=5")
    folder = Path(scratch())
    if config:
        (folder / "config.json").write_text(config)
    with pytest.raises(SystemExit) as exit_info:
        main(["plan", str(folder), "--gpus", "2", *options])
    line = exit_info.value.code if isinstance(exit_info.value.code, str) else capsys.readouterr().err
    assert message in line
    assert "\n" not in line.strip()
