"""Once every diff is merged, their patches retire and the features keep working."""

import pytest
import torch
from safetensors.torch import load_file

import quantshard
from quantshard.formats import is_packed
from tests.merged.whole_job import STORAGES, assert_as_with_the_patches_alone, states
from tests.support import engines, experts, formats, jobs, memory, zero3
from tests.support.checkpoints import checkpoint
from tests.support.checks import our_warnings
from tests.support.ranks import ranks, scratch
from tools import diffs


def test_no_patch_stands_down_for_a_name_that_has_changed():
    found = ranks("renamed").run(states)[0]
    assert {found[diff.id] for diff in diffs.every_diff()} == {"applied"}


@pytest.mark.parametrize("patches", [{}, experts.OPT_IN])
def test_every_patch_with_a_diff_retires_and_the_features_stay(patches):
    found = ranks("default").run(states, patches=patches)[0]
    assert {found[diff.id] for diff in diffs.every_diff()} == {"upstream"}
    features = {path.stem for path in diffs.PATCHES.glob("proposals/*")} - ({"quantize_experts"} - patches.keys())
    features.remove("llamafactory_keep_packed")  # LLaMA-Factory has an environment of its own.
    assert {patch_id for patch_id, state in found.items() if state == "applied"} == features


def packages_of_a_loaded_weight(path, in_load_shares):
    with quantshard.load_shares() if in_load_shares else zero3.configured():
        weight = jobs.load(path).model.layers[0].mlp.up_proj.weight
    assert memory.is_shard(weight)
    return {cls.__module__.partition(".")[0] for cls in type(weight).__mro__} & {"transformers", "quantshard"}


@pytest.mark.parametrize(("in_load_shares", "loader"), [(False, "transformers"), (True, "quantshard")])
def test_transformers_shards_a_bitsandbytes_model_unless_load_shares_asks(in_load_shares, loader):
    assert ranks("default").run(packages_of_a_loaded_weight, checkpoint(), in_load_shares) == [{loader}] * 2


def load_train_and_save(path, engine, folder, is_published):
    with engines.under(engine) as start, our_warnings() as warnings:
        model = jobs.load(path, dtype="float32", **({"bits": None} if is_published else {}))
        parameters = [parameter for parameter in model.parameters() if parameter.ndim > 1 or is_packed(parameter)]
        assert any(map(is_packed, parameters)) and all(map(memory.is_shard, parameters))
        if is_published:
            model.save_pretrained(f"{folder}/base")
        else:
            assert is_packed(model.model.layers[0].mlp.experts.down_proj)
        adapted = jobs.add_lora(model, "float32")
        running, backward = start(adapted)
        step = running.step if engine == "zero3" else torch.optim.SGD(jobs.trainable(running), lr=0.1).step
        losses = []
        for _ in range(3):
            backward(loss := jobs.loss_of(running))
            step()
            losses.append(loss.item())
        adapted.save_pretrained(f"{folder}/adapter")
    assert not warnings, warnings
    return losses


@pytest.mark.parametrize(
    ("name", "engine"),
    [("awq", "zero3"), ("gptq", "fsdp2"), ("fp8", "fsdp1"), ("fp8", "zero3"), ("nf4", "zero3"), ("nf4", "fsdp2")],
)
def test_a_feature_loads_sharded_trains_and_saves_as_on_the_stock_libraries(name, engine):
    is_published = name != "nf4"
    path, patches = (formats.published(name), {}) if is_published else (checkpoint("mixtral"), experts.OPT_IN)
    folders = {way: scratch() for way in ("default", "patched")}
    on_merged, on_stock = (
        ranks(way).run(load_train_and_save, path, engine, folder, is_published, patches=patches)[0]
        for way, folder in folders.items()
    )
    assert on_merged == pytest.approx(on_stock, abs=1e-5) and on_merged[-1] < on_merged[0]
    saved, expected = (load_file(f"{folder}/adapter/adapter_model.safetensors") for folder in folders.values())
    assert saved and all(tensor.any() for tensor in saved.values())
    torch.testing.assert_close(saved, expected)
    if is_published:
        assert formats.bits_in(f"{folders['default']}/base") == formats.bits_in(f"{folders['patched']}/base")


@pytest.mark.parametrize("engine", STORAGES)
@pytest.mark.parametrize("way", ["renamed", "default"])
def test_a_job_holds_reads_and_sends_no_more_than_with_the_patches_alone(way, engine):
    assert_as_with_the_patches_alone(way, engine)
