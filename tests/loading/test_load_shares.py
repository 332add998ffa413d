"""`load_shares`: a load for a script that calls FSDP itself, with no accelerate and no environment variable."""

import json
import os
import sys

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh

from tests.support import commands, fsdp, jobs, memory, trainers
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike, our_warnings
from tests.support.ranks import ROOT, fresh_cpu_ranks, ranks, require, require_engine


def train_by_hand(path, version, over, mesh, **settings):
    """The fraction of the model that is held after the load and after training, and the losses."""
    import quantshard

    unsharded = jobs.add_lora(jobs.load(path, **settings), r=1, lora_alpha=1)
    size, reference = memory.model_bytes(unsharded), jobs.train_plainly(unsharded)
    del unsharded
    before = memory.live_bytes()
    with our_warnings() as messages:
        with quantshard.load_shares(over):
            model = jobs.load(path, **settings)
        held = [(memory.live_bytes() - before) / size]
        model = fsdp.by_hand(jobs.add_lora(model, r=1, lora_alpha=1), version, **({"mesh": mesh} if mesh else {}))
        losses = jobs.train_plainly(model)
    assert fsdp.is_sharded(model)
    assert not messages
    return [*held, (memory.live_bytes() - before) / size], (losses, reference)


def over_all_ranks(path, version, kind, **settings):
    mesh = init_device_mesh(jobs.DEVICE, (dist.get_world_size(),)) if version == 2 else None
    return train_by_hand(path, version, {"mesh": mesh, "group": dist.group.WORLD}.get(kind), mesh, **settings)


def assert_halves(outcomes):
    assert all(0.45 < fraction < 0.6 for held, _ in outcomes for fraction in held), outcomes
    assert_trains_alike((losses for _, losses in outcomes), exact=True)


@cases(
    "version, kind, storage, double",
    fast=[(2, "mesh", "uint8", True), (1, None, "uint8", False)],
    slow=[(2, "group", "bfloat16", False)],
)
def test_each_rank_holds_its_half(version, kind, storage, double):
    require_engine(f"fsdp{version}")
    require("bitsandbytes>=0.47" if version == 1 else "bitsandbytes")  # Older CPU kernels take no bf16 words.
    assert_halves(ranks().run(over_all_ranks, checkpoint("deep"), version, kind, storage=storage, double=double))


def over_a_part(path, layout):
    grid = init_device_mesh(jobs.DEVICE, (2, 2), mesh_dim_names=("rows", "columns"))
    mesh = grid if layout == "hybrid" else grid["rows"]  # Ranks 0 and 2, and ranks 1 and 3.
    if layout == "one group alone" and dist.get_rank() % 2 == 0:
        return None
    return train_by_hand(path, 2, mesh.get_group() if layout == "one group alone" else mesh, mesh, double=True)


@parameterized.expand(["hybrid", "strided", "one group alone"])
@pytest.mark.slow
def test_a_mesh_may_replicate_or_leave_ranks_out(layout):
    require_engine("fsdp2")
    outcomes = ranks(world=4).run(over_a_part, checkpoint("deep"), layout)
    assert_halves(list(filter(None, outcomes)))


def losses_with_unseeded_adapters(path, version):
    import quantshard

    mesh = init_device_mesh(jobs.DEVICE, (2, 2), mesh_dim_names=("replicas", "shards"))
    with quantshard.load_shares(mesh):
        model = jobs.add_lora(jobs.load(path))
    torch.manual_seed(dist.get_rank())
    for parameter in jobs.trainable(model):
        torch.nn.init.normal_(parameter, std=0.1)
    hybrid = {"device_mesh": mesh, "sharding_strategy": torch.distributed.fsdp.ShardingStrategy.HYBRID_SHARD}
    model = fsdp.by_hand(model, version, **hybrid if version == 1 else {"mesh": mesh})
    assert fsdp.is_sharded(model)
    return jobs.train_plainly(model)


@parameterized.expand([1, 2])
def test_replicas_train_the_same_adapter_despite_different_seeds(version):
    require_engine("fsdp2")
    require("bitsandbytes>=0.47" if version == 1 else "bitsandbytes")  # Older CPU kernels take no bf16 words.
    first, *others = ranks(world=4).run(losses_with_unseeded_adapters, checkpoint(), version)
    assert others == [first] * 3


def save_from_a_subgroup(path, folder):
    """The job's rank 0 has no part in it."""
    import quantshard

    mesh = init_device_mesh(jobs.DEVICE, (2, 2), mesh_dim_names=("rows", "columns"))["rows"]
    if dist.get_rank() % 2:
        os.environ["QUANTSHARD_WAIT_SECONDS"] = "10"
        with quantshard.load_shares(mesh):
            model = jobs.load(path)
        model.save_pretrained(f"{folder}/sharded/base")
        model = fsdp.by_hand(jobs.add_lora(model), 2, mesh=mesh)
        assert fsdp.is_sharded(model)
        model.save_pretrained(f"{folder}/sharded/adapter")
    elif dist.get_rank() == 0:
        (model := jobs.load(path)).save_pretrained(f"{folder}/whole/base")
        jobs.add_lora(model).save_pretrained(f"{folder}/whole/adapter")
    dist.barrier()


def test_a_subgroup_saves_without_the_other_ranks(tmp_path):
    require_engine("fsdp2")
    ranks(world=4).run(save_from_a_subgroup, checkpoint(), tmp_path)
    for file in ("base/model.safetensors", "adapter/adapter_model.safetensors"):
        assert (tmp_path / "sharded" / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()


def new_head(path):
    import quantshard

    torch.manual_seed(dist.get_rank())
    with quantshard.load_shares():  # On ranks that have not applied the patches.
        model = jobs.load(path, auto="AutoModelForSequenceClassification")
    return "<share" in repr(model.score.weight), jobs.digest(model.score.weight)


def test_load_shares_applies_the_patches_and_gives_all_ranks_one_new_head():
    with fresh_cpu_ranks("stock") as group:
        first, second = group.run(new_head, checkpoint())
    assert first == second
    assert first[0]


def load_unquantized(path):
    import quantshard

    with our_warnings() as messages, quantshard.load_shares():
        jobs.load(path, bits=None)
    return messages


def test_an_unquantized_model_gives_a_warning():
    (message,), others = ranks().run(load_unquantized, checkpoint())
    assert "shards only quantized models" in message
    assert others == []


def pass_a_number():
    import quantshard

    with quantshard.load_shares(2):
        pass


def test_anything_but_a_mesh_or_a_group_is_refused():
    assert all("takes a DeviceMesh or a ProcessGroup" in error for error in ranks().errors(pass_a_number))


@pytest.mark.slow
@pytest.mark.parametrize("example", ["plain_fsdp2", "fabric"])
def test_an_example_trains_sharded_and_saves_its_adapter(example, tmp_path):
    require_engine("fsdp2")
    pytest.importorskip("lightning_fabric" if example == "fabric" else "torch")
    model = trainers.with_tokenizer(checkpoint("deeper"), tmp_path / "model")
    size = memory.model_bytes(jobs.load(model, dtype="bfloat16" if jobs.DEVICE == "cuda" else "float32"))
    launcher = f"{sys.executable} -m torch.distributed.run --nproc-per-node 2 --master-port $PORT"
    line = f"{launcher} {ROOT}/examples/{example}.py --model {model} --steps 2 --output out"
    _, reports = commands.probed(line, tmp_path)
    for report in reports:
        assert report["engines"] == ["fsdp2"]
        assert report["loaded"][0] / size < 0.56
        assert max(report["steps"]) / size < 0.75
    adapter = load_file(tmp_path / "out/adapter_model.safetensors")
    rank = json.loads((tmp_path / "out/adapter_config.json").read_text())["r"]
    assert all(sorted(tensor.shape) == [rank, 256] and tensor.any() for tensor in adapter.values())
