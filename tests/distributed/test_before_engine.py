"""Between the sharded load and the engine, a script can read and edit the model as if it were unsharded."""

import contextlib
import copy
import functools
import itertools
import os
import time
import warnings
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from safetensors.torch import load_file
from torch.utils._pytree import tree_map

from tests.support import fsdp, jobs, memory, scripts
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike
from tests.support.formats import published
from tests.support.ranks import ranks, require, require_engine, scratch

ENGINES = ["zero3", "fsdp"]


@contextlib.contextmanager
def sharded(path, engine, **settings):
    if engine == "fsdp":
        fsdp.configure(2)
        model = jobs.load(path, double=True, **settings)
        assert "<share" in repr(model.lm_head.weight)
        yield model
    else:
        from tests.support import zero3

        with zero3.configured():
            model = jobs.load(path, double=True, **settings)
            assert hasattr(model.lm_head.weight, "ds_id")
            yield model


def describe(result):
    def of_leaf(leaf):
        if isinstance(leaf, torch.Tensor):
            return jobs.digest(leaf), leaf.device.type, leaf.requires_grad
        return leaf.tobytes() if isinstance(leaf, numpy.ndarray) else repr(leaf)

    return tree_map(of_leaf, result)


def outcome(script, model):
    """The script's result or its error, as plain data."""
    torch.manual_seed(0)
    try:
        return describe(script(model.train(), model.lm_head.weight))  # In eval mode, some CPUs reorder weights.
    except Exception as error:
        return f"raised {type(error).__name__}: {error}"


def growth_since(before):
    """The backend's thread holds a collective's tensors for a moment after it has ended."""
    deadline = time.monotonic() + 2
    while (growth := memory.live_bytes(at_once=True) - before) > 0 and time.monotonic() < deadline:
        time.sleep(0.01)
    return growth


def read_both(path, engine):
    unsharded, outcomes = jobs.load(path, double=True, storage="uint8"), {}
    with sharded(path, engine, storage="uint8") as model, warnings.catch_warnings():
        warnings.filterwarnings("error", "quantshard")
        for name, script in {**scripts.LOOKS, **scripts.READS}.items():
            expected, before = outcome(script, unsharded), memory.live_bytes(at_once=True)
            result = outcome(script, model)
            still_sharded = all("<share" in repr(parameter) for parameter in model.parameters())
            outcomes[name] = result, expected, still_sharded, growth_since(before)
    return outcomes


@functools.cache
def reads(engine):
    return ranks(world=3).run(read_both, checkpoint("odd"), engine)


@pytest.mark.parametrize("name", [*scripts.LOOKS, *scripts.READS])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_read_matches_the_unsharded_model_and_leaves_no_copy(engine, name):
    require_engine(engine)
    require("transformers>=4.57" if name in ("pickle", "save_model") else "transformers")
    for result, expected, still_sharded, growth in (rank[name] for rank in reads(engine)):
        assert not str(expected).startswith("raised"), expected
        assert result == expected
        assert still_sharded and growth <= 0


def read_metadata_on_rank_0(path, engine):
    os.environ["QUANTSHARD_WAIT_SECONDS"] = "1"
    with sharded(path, engine) as model:
        if dist.get_rank() == 0:
            for script in scripts.LOOKS.values():
                script(model, model.lm_head.weight)
            repr(list(model.parameters()))
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in model.parameters()}.values())


@pytest.mark.parametrize("engine", ENGINES)
def test_metadata_needs_no_other_rank_and_the_storage_has_the_shards_size(engine):
    require_engine(engine)
    packed_bytes = (2 * 101 + 5) * 64 * 2 + 2 * (4 * 64 + 3 * 160) * 64 // 2
    assert ranks().run(read_metadata_on_rank_0, checkpoint(), engine) == pytest.approx(
        [packed_bytes / 2] * 2, rel=0.01
    )


def edit_both(path, engine, name):
    def edited(model):
        return outcome(scripts.EDITS[name], model), jobs.bits_of(model)

    expected = edited(jobs.load(path, double=True))
    with sharded(path, engine) as model:
        return edited(model), expected


EDITS_UNDER_ZERO3 = [
    "kaiming",
    "through_a_view",
    "out",
    "broadcast",
    "numpy_view",
    "load_state_dict",
    "cast_a_layer",
    "resize",
    "rebuild",
    "wrap_in_a_new_parameter",
]
EDITS_UNDER_FSDP = [
    "xavier_by_rank",
    "by_index",
    "foreach",
    "dlpack",
    "set",
    "state_dict_aliases",
    "move_a_packed_layer",
    "kbit",
    "forward",
    "in_inference_mode",
]


@cases(
    "engine, name",
    fast=[*itertools.product(["zero3"], EDITS_UNDER_ZERO3), *itertools.product(["fsdp"], EDITS_UNDER_FSDP)],
    slow=[("fsdp", name) for name in scripts.EDITS if name not in EDITS_UNDER_ZERO3 + EDITS_UNDER_FSDP],
    among=itertools.product(ENGINES, scripts.EDITS),
)
def test_an_edit_matches_the_unsharded_model(engine, name):
    require_engine(engine)
    for result, expected in ranks().run(edit_both, checkpoint(), engine, name):
        assert not str(expected[0]).startswith("raised"), expected[0]
        assert result == expected


def train_edited(path, engine, name):
    def build():
        model = jobs.load(path)
        torch.manual_seed(0)
        scripts.EDITS[name](model.train(), model.lm_head.weight)
        return jobs.add_lora(model)

    if engine == "zero3":
        from tests.support import zero3

        return zero3.train_both(build)
    return fsdp.train_both(build, int(engine[-1]))


@cases(
    "engine, name",
    fast=[("zero3", "set_the_last_rows"), ("fsdp1", "keep_some_rows"), ("fsdp2", "move_into_a_new_layer")],
    slow=[("zero3", "wrap_in_a_new_parameter"), ("fsdp2", "transpose")],
    among=itertools.product(
        ["zero3", "fsdp1", "fsdp2"],
        ["set_the_last_rows", "move_into_a_new_layer", "wrap_in_a_new_parameter", "keep_some_rows", "transpose"],
    ),
)
def test_an_edited_model_trains_under_each_engine(engine, name):
    require_engine(engine.rstrip("12"))
    require("accelerate>=1.6")
    assert_trains_alike(ranks().run(train_edited, checkpoint(), engine, name))


def train_dequantized(path):
    return fsdp.train_both(lambda: jobs.add_lora(jobs.load(path).dequantize()), 2)


def test_fsdp2_trains_a_sharded_model_that_was_dequantized():
    require_engine("fsdp")
    require("accelerate>=1.6")
    assert_trains_alike(ranks().run(train_dequantized, checkpoint(), seconds=30))


def cast_every_parameter(path, engine):
    """The model's loss after the refusal, and that of a fresh one."""
    with sharded(path, engine) as model, pytest.raises(ValueError, match="Casting a quantized weight"):
        torch.nn.Module.type(model.model.layers[0].mlp, torch.float16)
    with sharded(path, engine) as fresh:
        return jobs.loss_of(model).item(), jobs.loss_of(fresh).item()


@pytest.mark.parametrize("engine, name", [("zero3", "awq"), ("fsdp", "nf4")])
def test_a_cast_of_a_quantized_weights_bytes_is_refused(engine, name):
    require_engine(engine)
    for loss, expected in ranks().run(
        cast_every_parameter, checkpoint() if name == "nf4" else published(name), engine
    ):
        assert loss == expected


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


def read_alone_and_go_on(path, engine):
    accelerator = fsdp.accelerator(2) if engine == "fsdp" else None
    with sharded(path, engine) as model:
        if dist.get_rank() == 0:
            model.lm_head.weight.sum()
        if accelerator:
            fsdp.prepare(accelerator, jobs.add_lora(model))
        else:
            from tests.support import zero3

            zero3.initialize(jobs.add_lora(model), zero3.config())


@parameterized.expand(ENGINES)
def test_a_read_on_one_rank_fails_when_the_others_reach_the_engine(engine):
    require("accelerate>=1.6")
    require_engine(engine)
    for error in ranks().errors(read_alone_and_go_on, checkpoint(), engine, seconds=30):
        assert "rank 0 wants to read a sharded parameter" in error and "`if rank == 0:`" in error


def snapshots_after_training(path, engine):
    accelerator = fsdp.accelerator(2) if engine == "fsdp" else None
    with sharded(path, engine) as model:
        head = model.lm_head.weight
        expected, snapshots = head.detach().clone(), [head.detach(), head.detach().float()]
        model = jobs.add_lora(model)
        head.requires_grad_(True)
        if accelerator:
            model, optimizer = fsdp.prepare(accelerator, model)
            jobs.train_plainly(model, 1, optimizer)
        else:
            from tests.support import zero3

            zero3.train(zero3.initialize(model, zero3.config()), 1)
    return [snapshot.to(expected.dtype).equal(expected) for snapshot in snapshots]


@parameterized.expand(ENGINES)
def test_a_view_from_before_the_engine_keeps_its_values(engine):
    require("accelerate>=1.6")
    require_engine(engine)
    assert ranks().run(snapshots_after_training, checkpoint(), engine) == [[True, True]] * 2


def save_own_state_dict(path, folder, engine):
    jobs.on_rank0(jobs.load(path, double=True).save_pretrained, f"{folder}/whole")
    with sharded(path, engine) as model:
        model.save_pretrained(f"{folder}/sharded", state_dict=model.state_dict())
        torch.save(model, f"{folder}/model{dist.get_rank()}.pt")


def open_pickle(path, folder):
    model = torch.load(f"{folder}/model0.pt", weights_only=False)
    return jobs.loss_of(model).item() == jobs.loss_of(jobs.load(path, double=True)).item()


@parameterized.expand(ENGINES)
def test_saved_files_are_unsharded_and_open_without_quantshard(engine):
    require_engine(engine)
    require("transformers>=5")
    folder, path = Path(scratch()), checkpoint("tied")
    ranks().run(save_own_state_dict, path, str(folder), engine, seconds=30)
    assert (folder / "sharded/model.safetensors").read_bytes() == (folder / "whole/model.safetensors").read_bytes()
    assert b"quantshard." not in (folder / "model0.pt").read_bytes()
    assert ranks("stock").run(open_pickle, path, str(folder)) == [True] * 2


def gather_beside_a_float_model(path):
    import deepspeed

    from tests.support import zero3

    expected = jobs.load(path).lm_head.weight.detach()
    with zero3.configured() as config:
        other, model = jobs.load(path, bits=None), jobs.load(path)
        head = model.lm_head.weight
        assert (head.ds_shape, head.ds_numel, head.ds_status.name) == (head.shape, head.numel(), "NOT_AVAILABLE")
        with deepspeed.zero.GatheredParameters([other.lm_head.weight, head], modifier_rank=0):
            if dist.get_rank() == 0:
                assert head.ds_status.name == "AVAILABLE" and head.equal(other.lm_head.weight)
                head.data.mul_(2)
        assert "<share" in repr(head) and other.lm_head.weight.numel() == 0
        assert head.equal(2 * expected)
        ids = {parameter: parameter.ds_id for parameter in model.parameters()}
        zero3.initialize(model, config)
    assert ids == {parameter: parameter.ds_id for parameter in model.parameters()}
    assert len({parameter.ds_id for parameter in (*model.parameters(), *other.parameters())}) == 2 * len(ids)


def test_zero3s_attributes_and_gathering_work_before_the_engine():
    require("deepspeed")
    ranks().run(gather_beside_a_float_model, checkpoint())


def use_copies_on_rank0(path, folder):
    from tests.support import zero3

    with sharded(path, "zero3") as model:
        copies = [copy.deepcopy(model.lm_head.weight), torch.nn.Parameter(model.lm_head.weight.data)]
        expected = model.lm_head.weight.detach().clone()
        with jobs.gathered(copies):
            assert dist.get_rank() or all(each.equal(expected) for each in copies)
        assert all("<share" in repr(each) for each in copies)
        model = jobs.add_lora(model, modules_to_save=["lm_head"])
        jobs.on_rank0(model.save_pretrained, folder)
        model.copy = copies[0]
        zero3.initialize(model, zero3.config())
    assert min(ids := [parameter.ds_id for parameter in model.parameters()]) >= 0 and len(set(ids)) == len(ids)


def test_copies_can_be_gathered_and_an_adapter_saved_on_one_rank():
    require("deepspeed>=0.20")
    ranks().run(use_copies_on_rank0, checkpoint(), scratch(), seconds=30)


def save_a_slice(path, folder, engine):
    with sharded(path, engine) as model:
        state_dict = {**model.state_dict(), "lm_head.weight": model.lm_head.weight.data[:100]}
        model.save_pretrained(folder, state_dict=state_dict)
    return load_file(f"{folder}/model.safetensors")["lm_head.weight"].equal(jobs.load(path).lm_head.weight[:100].cpu())


@parameterized.expand(ENGINES)
def test_a_state_dict_with_a_slice_is_saved(engine):
    require_engine(engine)
    assert ranks().run(save_a_slice, checkpoint(), scratch(), engine, seconds=30) == [True] * 2


def share_a_weight_between_units(path):
    engine = fsdp.accelerator(2)
    model = jobs.add_lora(jobs.load(path), layer_replication=[[0, 2], [1, 2]])
    jobs.loss_of(fsdp.prepare(engine, model)[0])


def test_fsdp2_still_refuses_a_weight_that_two_units_share():
    require_engine("fsdp")
    require("torch>=2.13", "accelerate>=1.6")
    assert all("another FSDP group" in error for error in ranks().errors(share_a_weight_between_units, checkpoint()))
