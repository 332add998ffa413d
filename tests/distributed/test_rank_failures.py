"""One rank's bad input ends every rank's load, with an error that names the rank and the cause."""

import contextlib
import itertools
import re
import shutil
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from safetensors.torch import load_file, save_file

from tests.support import formats, fsdp, jobs, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ranks, require, require_engine, scratch


def damaged(damage, path=None):
    folder = shutil.copytree(path or checkpoint(layout="sharded"), Path(scratch()) / "copy")
    files = sorted(folder.glob("*.safetensors"))
    if damage == "truncated":
        files[-1].write_bytes(files[-1].read_bytes()[:-100])
    elif damage == "missing":
        files[-1].unlink()
    elif damage == "no_config":
        (folder / "config.json").unlink()
    elif damage == "wrong_shape":
        path, key = next((path, key) for path in files for key in load_file(path) if re.search(r"up_.*weight", key))
        tensors = {name: value.clone() for name, value in load_file(path).items()}
        save_file({**tensors, key: tensors[key][:-2]}, path, {"format": "pt"})
    return str(folder)


@contextlib.contextmanager
def engine_configured(engine):
    with zero3.configured() if engine == "zero3" else contextlib.nullcontext(fsdp.configure(2)):
        yield


class RunsOutOfMemory(torch.overrides.TorchFunctionMode):
    """Asks the real allocator for an impossible amount, in place of the tenth shard that is allocated."""

    countdown = 10

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.empty and str((kwargs or {}).get("device")).startswith(jobs.DEVICE):
            self.countdown -= 1
            if self.countdown == 0:
                torch.empty(2**50, device=jobs.DEVICE)
        return func(*args, **(kwargs or {}))


def load(engine, good, bad=None, bad_rank=1, trouble=None, **settings):
    mode = contextlib.nullcontext()
    if dist.get_rank() == bad_rank:
        good = bad or good
        if trouble == "memory":
            mode = RunsOutOfMemory()
        elif trouble == "slow":
            time.sleep(25)
        elif trouble == "settings":
            settings["quant_type"] = "fp4"
        elif trouble:
            import quantshard

            quantshard.remove_patches()
            quantshard.apply_patches(skip=[trouble])
    expected = None
    if not (bad or trouble):
        is_published = Path(good, "twin").exists()
        expected = formats.stored_bits(good) if is_published else jobs.bits_of(jobs.load(good, **settings))
    with engine_configured(engine), mode:
        model = jobs.load(good, **settings)
    return expected is None or jobs.bits_of(model) == expected


def assert_all_fail_then_recover(engine, rank, cause, path=None, **options):
    group, start = ranks(world=3), time.monotonic()
    for error in group.errors(load, engine, path or checkpoint(layout="sharded"), bad_rank=rank, **options):
        assert error.startswith(f"RankError: rank {rank} "), error
        assert any(word in error for word in cause.split("|")), error
    assert time.monotonic() - start < 60
    assert group.run(load, engine, path or checkpoint()) == [True] * 3


# For each damage, the rank that gets the bad copy, and words of which its error has one.
DAMAGES = {
    "truncated": (1, "truncated|deserializing"),
    "missing": (0, "No such file|does not appear"),
    "no_config": (2, "config.json"),
    "wrong_shape": (1, "up_proj"),
}


@cases(
    "engine, damage",
    fast=[("zero3", "truncated"), ("zero3", "no_config"), ("fsdp", "missing"), ("fsdp", "wrong_shape")],
    among=itertools.product(["zero3", "fsdp"], DAMAGES),
)
def test_a_bad_file_on_one_rank(engine, damage):
    require_engine(engine)
    rank, cause = DAMAGES[damage]
    assert_all_fail_then_recover(engine, rank, cause, bad=damaged(damage))


@cases(
    "name, engine, damage",
    fast=[("awq", "zero3", "truncated"), ("fp8", "fsdp", "wrong_shape")],
    rest=[
        ("gptq", "fsdp", "missing"),
        ("mixed", "zero3", "wrong_shape"),
        ("mixed", "fsdp", "missing"),
        ("eetq", "zero3", "truncated"),
        ("eetq", "fsdp", "no_config"),
    ],
)
def test_a_bad_file_on_one_rank_in_each_format(name, engine, damage):
    require_engine(engine)
    rank, cause = DAMAGES[damage]
    path = formats.in_files(formats.published(name), "sharded")
    assert_all_fail_then_recover(engine, rank, cause, path, bad=damaged(damage, path))


def _other_scales(tensors):
    tensors["model.layers.0.mlp.up_proj.weight_scale_inv"] *= 2


@pytest.mark.parametrize(
    ("edit", "settings", "trouble", "cause"),
    [
        (_other_scales, {}, None, "different checkpoints: model.layers.0.mlp.up_proj.weight_scale_inv"),
        (None, {"activation_scheme": "static"}, None, "activation_scheme"),
        (None, {"fmt": "e5m2"}, None, "a sharded load"),
        (None, {}, "shard_quantized_checkpoints", "a sharded load"),
        (None, {}, "memory", "allocate"),
    ],
)
def test_other_trouble_on_one_rank_with_a_published_checkpoint(edit, settings, trouble, cause):
    require_engine("zero3")
    path = formats.published("fp8-128", "wide")
    assert_all_fail_then_recover("zero3", 2, cause, path, bad=formats.edited(path, edit, **settings), trouble=trouble)


def fine_tuned(layout, key, row):
    """The same checkpoint, but for one row of one tensor."""
    folder = shutil.copytree(checkpoint(layout=layout), Path(scratch()) / "copy")
    for path in [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        tensors = {name: value.clone() for name, value in (torch.load if layout == "bin" else load_file)(path).items()}
        if key in tensors:
            tensors[key][row] += 0.01
            torch.save(tensors, path) if layout == "bin" else save_file(tensors, path, {"format": "pt"})
    return str(folder)


@parameterized.expand(
    [
        ("zero3", ("sharded", "model.layers.1.self_attn.v_proj.weight", -1)),
        ("fsdp", ("bin", "lm_head.weight", -1)),
        ("zero3", ("bin", "model.embed_tokens.weight", 50)),
        ("fsdp", ("sharded", "model.embed_tokens.weight", 50)),
        ("zero3", ("single", "model.layers.0.mlp.up_proj.weight", 1 + 160 // 3)),
    ]
)
def test_another_fine_tune_on_one_rank(engine, case):
    require_engine(engine)
    for error in ranks(world=3).errors(load, engine, checkpoint(layout=case[0]), fine_tuned(*case), bad_rank=2):
        assert error.startswith(f"RankError: rank 2 and rank 0 have different checkpoints: {case[1]}"), error


@parameterized.expand(
    [
        ("memory", "allocate"),
        ("settings", "bnb_4bit_quant_type"),
        ("release_4bit_weights", "release_4bit_weights"),
        ("zero3_partition_on_load", "a sharded load"),
    ]
)
def test_other_trouble_on_one_rank(trouble, cause):
    require_engine("zero3")
    assert_all_fail_then_recover("zero3", 2, cause, trouble=trouble)


def test_a_wrong_shape_on_every_rank():
    require_engine("zero3")
    for error in ranks(world=3).errors(
        load, "zero3", checkpoint(), bad=checkpoint(), bad_rank=None, intermediate_size=96
    ):
        assert "but the model needs" in error


def test_an_error_that_every_rank_has_keeps_its_type():
    require_engine("zero3")
    errors = ranks(world=3).errors(load, "zero3", damaged("missing"), bad="unused", bad_rank=None)
    assert all(error.startswith(("FileNotFoundError", "OSError")) for error in errors)


@pytest.mark.slow
def test_a_slow_rank_is_waited_for():
    require("deepspeed")
    assert ranks(world=3).run(load, "zero3", checkpoint(), trouble="slow") == [True] * 3
