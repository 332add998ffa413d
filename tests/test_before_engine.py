"""What scripts do to a model between its sharded load and the engine gives what it gives on a whole model."""

import contextlib
import itertools
import warnings
from pathlib import Path

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from safetensors.torch import save_file

from tests.support import fsdp, jobs
from tests.support.checkpoints import checkpoint
from tests.support.ranks import needed, ranks, require, scratch

ENGINES = ["zero3", "fsdp"]


def require_engine(engine):
    if engine == "zero3":
        require("deepspeed")
    elif not needed("fsdp_shard_on_load"):
        pytest.skip("this release does not load shares under FSDP")


@contextlib.contextmanager
def sharded(path, engine):
    if engine == "fsdp":
        fsdp.configure(2)
        model = jobs.load(path, double=True)
        assert "<share" in repr(model.lm_head.weight)
        yield model
    else:
        from tests.support import zero3

        with zero3.configured():
            model = jobs.load(path, double=True)
            assert hasattr(model.lm_head.weight, "ds_id")
            yield model


def edit_a_float_copy(model, head):
    values = head.data.float()
    values[5:50] = values[50:].mean(0)
    head.data.copy_(values)


def compare_with_a_snapshot(model, head):
    before = head.detach().float()
    head.data.mul_(2)
    return head.data.float() - before


def restore_a_backup(model, head):
    backup = head.detach().to("cpu", copy=True)
    head.data.zero_()
    head.data.copy_(backup)


def keep_the_old_data(model, head):
    old = head.data
    head.data = torch.zeros_like(head)
    head.data[:90] = old[:90]


def round_through_float8(model, head):
    head.data = head.data.to(torch.float8_e4m3fn).to(torch.bfloat16)


def edit_an_alias_after_a_move(model, head):
    alias = head.data
    model.lm_head.to(jobs.DEVICE)
    alias[5:50] = 0.1


def edit_an_assigned_cast(model, head):
    head.data = alias = head.data.float()
    alias[5:50] = 0.1


def tie_by_data(model, head):
    embeddings = model.get_input_embeddings().weight
    head.data = embeddings.data
    embeddings.data.mul_(2)


def edit_while_gathered(model, head):
    with jobs.gathered([head]):
        head.data[5:50] = 0.1


def dequantize(model, head):
    weight = model.model.layers[0].mlp.up_proj.weight
    return bnb.functional.dequantize_4bit(weight.data, weight.quant_state)


def train_after_inference_mode(model, head):
    with torch.inference_mode():
        jobs.loss_of(model)
    head.requires_grad_(True)
    jobs.loss_of(model).backward()
    return head.grad


SCRIPTS = [
    edit_a_float_copy,
    compare_with_a_snapshot,
    restore_a_backup,
    keep_the_old_data,
    round_through_float8,
    edit_an_alias_after_a_move,
    edit_an_assigned_cast,
    tie_by_data,
    edit_while_gathered,
    dequantize,
    train_after_inference_mode,
]


def run_both(path, engine, name):
    def outcome(model):
        model.train()  # In eval mode, some CPU kernels reorder a whole model's weights.
        result = globals()[name](model, model.lm_head.weight)
        return result is None or jobs.digest(result), jobs.bits_of(model)

    expected = outcome(jobs.load(path, double=True))
    with sharded(path, engine) as model:
        assert outcome(model) == expected


@parameterized.expand(itertools.product(ENGINES, [script.__name__ for script in SCRIPTS]))
def test_same_bits_as_on_a_whole_model(engine, name):
    require_engine(engine)
    ranks().run(run_both, checkpoint(), engine, name)


def hash_like_trl(model):
    values = (value.cpu() for _, value in sorted(model.state_dict().items()))
    return [(value.float() if value.dtype == torch.bfloat16 else value).numpy().tobytes() for value in values]


READS = {
    "hash": hash_like_trl,
    "statistics": lambda model: [(p.data.max().item(), p.detach().float().norm().item()) for p in model.parameters()],
    "checks": lambda model: [
        (bool(p.data.isnan().any()), torch.equal(p.data, p.data + 1)) for p in model.parameters()
    ],
    "clones": lambda model: [jobs.digest(p.detach().clone()) for p in model.parameters()],
    "backups": lambda model: [jobs.digest(p.data.to("cpu", copy=True)) for p in model.parameters()],
    "lists": lambda model: model.lm_head.weight.data.tolist(),
}


def read_both(path, engine, name):
    expected = READS[name](jobs.load(path, double=True))
    with sharded(path, engine) as model, warnings.catch_warnings():
        warnings.filterwarnings("error", "quantshard")
        assert repr(READS[name](model)) == repr(expected)
        assert all("<share" in repr(p) for p in model.parameters())


@parameterized.expand(itertools.product(ENGINES, READS))
def test_a_read_leaves_shares_as_shares(engine, name):
    require_engine(engine)
    ranks().run(read_both, checkpoint(), engine, name)


def files_warned_about(path, engine):
    with sharded(path, engine) as model, pytest.warns(match="quantshard") as caught:
        model.model.layers[0].mlp.up_proj.weight.data.zero_()
        jobs.loss_of(model)
    return [Path(warning.filename).name for warning in caught if "quantshard: " in str(warning.message)]


@parameterized.expand(ENGINES)
def test_warnings_point_at_the_caller(engine):
    require_engine(engine)
    assert ranks().run(files_warned_about, checkpoint(), engine) == [["test_before_engine.py", "jobs.py"]] * 2


def edit_in_opposite_orders(path, engine):
    with sharded(path, engine) as model:
        for name in sorted(["lm_head.weight", "model.embed_tokens.weight"], reverse=dist.get_rank() == 1):
            model.get_parameter(name).data.mul_(2)


@parameterized.expand(ENGINES)
def test_ranks_that_need_different_parameters_do_not_mix_them(engine):
    require_engine(engine)
    for error in ranks().errors(edit_in_opposite_orders, checkpoint(), engine):
        assert "rank 0 needs lm_head.weight" in error and "rank 1 needs model.embed_tokens.weight" in error


def save_state_dict(path, folder, with_safetensors):
    target = Path(folder, str(dist.get_rank()))
    with sharded(path, "zero3") as model:
        (save_file if with_safetensors else torch.save)(model.lm_head.state_dict(), target)


@parameterized.expand([(False,), (True,)])
def test_empty_tensors_are_not_written(with_safetensors):
    require("deepspeed")
    errors = ranks().errors(save_state_dict, checkpoint(), scratch(), with_safetensors)
    assert all("save_pretrained on all ranks" in error for error in errors)


def read_a_snapshot_too_late(path):
    from tests.support import zero3

    with sharded(path, "zero3") as model:
        snapshot = model.lm_head.weight.detach().float()
        zero3.initialize(jobs.add_lora(model), zero3.config())
        snapshot.sum()


def test_a_snapshot_that_never_got_its_values_is_refused():
    require("deepspeed")
    assert all("`.clone()` it" in error for error in ranks().errors(read_a_snapshot_too_late, checkpoint()))


def share_a_weight_between_units(path):
    engine = fsdp.accelerator(2)
    model = jobs.add_lora(jobs.load(path), layer_replication=[[0, 2], [1, 2]])
    jobs.loss_of(fsdp.prepare(engine, model)[0])


def test_fsdp2_still_refuses_a_weight_that_two_units_share():
    require_engine("fsdp")
    require("torch>=2.13", "accelerate>=1.6")
    assert all("another FSDP group" in error for error in ranks().errors(share_a_weight_between_units, checkpoint()))
