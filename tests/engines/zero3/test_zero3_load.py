"""A ZeRO-3 load gives the bits of an unsharded one, for every kind of checkpoint and model."""

import itertools

import pytest
import torch
from parameterized import parameterized

from tests.support import jobs, trainers, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint, prequantized
from tests.support.checks import only_rank0_warns
from tests.support.ranks import ranks, require, require_8bit, scratch

pytest.importorskip("deepspeed")

FULL_READS = {"skip": ["read_own_share"]}
UNSHARDED_SCALES = {"skip": ["zero3_shard_scales"]}


def load_both(path, zero=None, **settings):
    reference = jobs.load(path, **settings)
    expected = jobs.bits_of(reference)
    with zero3.configured(**(zero or {})) as config:
        model = jobs.load(path, **settings)
        assert all("<share" in repr(parameter) and hasattr(parameter, "ds_id") for parameter in model.parameters())
        world = torch.distributed.get_world_size()
        assert all(len(p.ds_tensor) == -(-p.ds_numel // world) for p in model.parameters())
        assert len(list(model.parameters())) == len(list(reference.parameters()))
        with jobs.gathered(model.parameters()):
            assert {key: jobs.digest(value) for key, value in model.state_dict().items()} == expected
        import deepspeed

        engine = deepspeed.initialize(model=model, config=config)[0]
        with torch.no_grad():
            loss = engine(**jobs.batch()).loss.item()
    with torch.no_grad():
        assert (
            loss
            == zero3.cast_as_configured(reference, (zero or {}).get("dtype", "bfloat16"))(**jobs.batch()).loss.item()
        )
    return {parameter.ds_tensor.device.type for parameter in model.parameters()}


@cases(
    "world, kind, settings",
    fast=[(1, "llama", (4, False)), (2, "odd", (8, False)), (3, "odd", (4, True))],
    slow=[(4, "odd", (4, False))],
    among=itertools.product([1, 2, 3, 4], ["llama", "odd"], [(4, False), (4, True), (8, False)]),
)
def test_any_world_size(world, kind, settings):
    require_8bit(settings[0])
    ranks(world=world).run(load_both, checkpoint(kind), bits=settings[0], double=settings[1], storage="uint8")


@cases(
    "storage, quant_type",
    fast=[("uint8", "fp4"), ("float32", "nf4")],
    slow=[("int8", "nf4"), ("float16", "fp4")],
    among=itertools.product(["uint8", "int8", "float16", "bfloat16", "float32"], ["nf4", "fp4"]),
)
def test_every_storage_dtype(storage, quant_type):
    ranks(world=3).run(load_both, checkpoint(), storage=storage, quant_type=quant_type, double=quant_type == "fp4")


@cases("bits, double", fast=[(4, True)], slow=[(4, False), (8, False)])
def test_tensors_larger_than_one_read(bits, double):
    require_8bit(bits)
    ranks().run(load_both, checkpoint("wide"), bits=bits, double=double)


@cases(
    "patches, settings",
    fast=[(FULL_READS, (4, True)), (UNSHARDED_SCALES, (8, False))],
    slow=[(FULL_READS, (8, False)), (UNSHARDED_SCALES, (4, True))],
    among=itertools.product([FULL_READS, UNSHARDED_SCALES], [(4, False), (4, True), (8, False)]),
)
def test_without_the_optional_patches(patches, settings):
    require_8bit(settings[0])
    options = {"bits": settings[0], "double": settings[1], "storage": "uint8"}
    ranks(world=3).run(load_both, checkpoint("odd"), patches=patches, **options)


@cases(
    "kind, layout",
    fast=[("llama", "sharded"), ("tied", "bin")],
    among=itertools.product(["llama", "tied"], ["sharded", "bin"]),
)
def test_file_layouts(kind, layout):
    ranks().run(load_both, checkpoint(kind, layout))


@cases(
    "patches, settings",
    fast=[(None, {"double": True, "storage": "uint8"}), (None, {"bits": 8})],
    slow=[(FULL_READS, {})],
    among=itertools.product([None, FULL_READS], [{}, {"double": True, "storage": "uint8"}, {"bits": 8}]),
)
def test_prequantized(patches, settings):
    if settings.get("bits") == 8:
        require("transformers>=5")  # Under ZeRO-3, transformers 4 fails on these unpatched too.
    ranks(world=3).run(load_both, prequantized(**settings), bits=None, patches=patches)


@cases(
    "kind, settings",
    fast=[("tied", {}), ("gpt2", {"bits": 8}), ("llama", {"skip": ["lm_head", "down_proj"]})],
    slow=[("t5", {"auto": "AutoModelForSeq2SeqLM"}), ("mixtral", {}), ("remote", {"trust_remote_code": True})],
    rest=[("opt", {}), ("gpt2", {}), ("llama", {"dtype": "float32"})],
)
def test_architectures(kind, settings):
    require_8bit(settings.get("bits"))
    zero = {"dtype": settings.get("dtype", "bfloat16")}
    ranks(world=3).run(load_both, checkpoint(kind), zero, **settings)


@cases("kind", fast=["llama", "prequantized"], slow=["gpt2", "mixtral"])
def test_without_mmap_the_bits_are_the_same(kind):
    require("transformers>=5.17")
    path, bits = (prequantized(double=True), None) if kind == "prequantized" else (checkpoint(kind), 4)
    ranks().run(load_both, path, bits=bits, disable_mmap=True)


def test_offloaded_partitions_stay_on_the_cpu():
    assert ranks().run(load_both, checkpoint(), {"offload_param": {"device": "cpu"}}) == [{"cpu"}] * 2


def load_with_new_head(path):
    auto = "AutoModelForSequenceClassification"
    torch.manual_seed(0)
    expected = jobs.bits_of(jobs.load(path, auto=auto))
    torch.manual_seed(torch.distributed.get_rank())
    with zero3.configured():
        model = jobs.load(path, auto=auto)
        return hasattr(model.score.weight, "ds_id"), jobs.bits_of(model), expected


def test_a_new_head_has_rank_0s_values_whatever_the_seeds():
    for partitioned, bits, expected in ranks(world=3).run(load_with_new_head, checkpoint()):
        assert partitioned
        assert bits == expected


def load_twice(path):
    import quantshard

    with zero3.configured():
        with quantshard.disabled():
            unsharded = jobs.on_rank0(jobs.load, path)
        sharded = jobs.load(path)
    return [any(hasattr(p, "ds_id") for p in model.parameters()) for model in (unsharded, sharded) if model]


def test_disabled_lets_one_rank_load_the_full_model():
    assert ranks().run(load_twice, checkpoint()) == [[False, True], [True]]


def load_only(path, **zero):
    with zero3.configured(**zero):
        jobs.load(path)


def test_zero_quantized_weights_is_refused():
    for error in ranks().errors(load_only, checkpoint(), zero_quantized_weights=True):
        assert "zero_quantized_weights would corrupt" in error


def load_in_turns(path, folder, through_trainer):
    from accelerate import PartialState

    state = trainers.arguments("zero3", folder) if through_trainer else PartialState(cpu=jobs.DEVICE == "cpu")
    with zero3.configured(), only_rank0_warns("main_process_first"), state.main_process_first():
        return hasattr(next(jobs.load(path, bits=None).parameters()), "ds_id")


@parameterized.expand([(False,), (True,)])
def test_a_load_inside_main_process_first_does_not_deadlock(through_trainer):
    assert ranks().run(load_in_turns, prequantized(), scratch(), through_trainer) == [False, False]
