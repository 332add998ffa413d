"""Stochastic rounding keeps an update that is smaller than a step, and gives the same bytes every time."""

import os

import pytest
import torch

from quantshard.cli.merge import device, lazy
from tests.support import formats
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.merging import edit_tensors, lora, merged, tensors_in, trained
from tests.support.updates import changed_keys, in_float32, reported, scaled, share, share_in

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("small_blocks")]


@pytest.mark.parametrize("dtype, factor", [("bfloat16", 0.001), ("float16", 0.0001)])
def test_a_small_update_is_kept_and_the_report_is_true(dtype, factor, capsys):
    base = checkpoint("deep")
    adapter = scaled(trained(base, lora("all-linear")), factor)
    before, exact, found = in_float32(base, adapter, 0), in_float32(base, adapter, 1), {}
    for rounding in ("stochastic", "nearest"):
        written = tensors_in(merged(base, adapter, "--dtype", dtype, "--rounding", rounding))
        found[rounding] = share(before, exact, written)
        assert reported(capsys) == pytest.approx(found[rounding][:2], abs=0.001)
    assert found["stochastic"].kept == pytest.approx(1, abs=0.01)
    assert found["nearest"].kept < 0.6


def test_each_value_is_one_of_the_two_beside_the_exact_one():
    adapter = trained(base := checkpoint(), lora("all-linear"))
    written = tensors_in(merged(base, adapter))
    for key, exact in in_float32(base, adapter, 1).items():
        toward_zero = exact.view(torch.int32) >> 16
        assert set((written[key].view(torch.int16) - toward_zero).unique().tolist()) <= {0, 1}


def test_a_saved_module_keeps_its_small_update():
    base, key = checkpoint(), "base_model.model.lm_head.weight"
    adapter, head = trained(base, lora(modules_to_save=["lm_head"])), tensors_in(base)["lm_head.weight"].float()
    edit_tensors(adapter, lambda tensors: tensors | {key: head * 1.001})
    written = tensors_in(merged(base, adapter))["lm_head.weight"]
    assert share({key: head}, {key: head * 1.001}, {key: written}).kept == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name, output", [("awq", "16bit"), ("awq", "same"), ("nvfp4", "same"), ("fp8", "same")])
def test_a_value_that_the_adapter_does_not_change_is_not_changed(name, output):
    def clear(key, tensor):
        return tensor * (torch.arange(len(tensor)) % 2)[:, None] * 0.02 if "lora_B" in key else tensor

    base = formats.published(name)
    adapter = trained(f"{base}/twin", lora(["up_proj"]))
    edit_tensors(adapter, lambda tensors: {key: clear(key, each) for key, each in tensors.items()})
    unchanged, out = (merged(base, each, "--format", output) for each in (scaled(adapter, 0), adapter))
    before, after = (in_float32(each, adapter, 0)["model.layers.1.mlp.up_proj.weight"] for each in (unchanged, out))
    assert before[0::2].equal(after[0::2]) and not before[1::2].equal(after[1::2])


@cases(
    "name, options",
    fast=[(None, []), ("awq", ["--format", "same"])],
    slow=[(None, ["--format", "fp8"]), (None, ["--onto", "nf4+double", "--format", "same"])],
)
def test_the_bytes_depend_on_neither_threads_nor_files(name, options, monkeypatch):
    if "--onto" in options:
        pytest.importorskip("bitsandbytes")
    base = formats.published(name) if name else checkpoint()
    adapter = scaled(trained(f"{base}/twin" if name else base, lora("all-linear")), 0.05)
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    first = merged(base, adapter, *options)
    monkeypatch.setattr(os, "cpu_count", lambda: 7)
    second = merged(base, adapter, *options, "--shard-size", 20_000 / 2**30)
    assert len(list(second.glob("*.safetensors"))) > 3
    assert not changed_keys(first, second)


def test_two_copies_of_a_tied_weight_stay_equal():
    def with_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]

    base = formats.edited(checkpoint("tied"), with_head)
    tensors = tensors_in(merged(base, trained(checkpoint("tied"), lora(trainable_token_indices=[3, 5]))))
    assert tensors["lm_head.weight"].equal(tensors["model.embed_tokens.weight"])


@pytest.mark.gpu
@pytest.mark.parametrize("output", ["16bit", "same", "fp8"])
@pytest.mark.parametrize(
    "name", ["gptq", "awq", "nvfp4", "fp8-tensor", "int4-zeros", "mxfp6-compressed", "eetq-saved"]
)
def test_a_gpu_gives_what_the_cpu_does(name, output, monkeypatch, capsys):
    monkeypatch.setattr(lazy, "GPU_BLOCK_VALUES", lazy.BLOCK_VALUES)
    base = formats.published(name)
    for factor in (0.05, 10):
        adapter = scaled(trained(f"{base}/twin", lora("all-linear")), factor)
        on_gpu = merged(base, adapter, "--format", output)
        assert "computed on the GPU" in capsys.readouterr().out
        with monkeypatch.context() as patch:
            patch.setattr(device, "choose", lambda: device.CPU)
            on_cpu = merged(base, adapter, "--format", output)
            assert share_in(on_gpu, base, adapter) == pytest.approx(share_in(on_cpu, base, adapter), rel=0.05)
