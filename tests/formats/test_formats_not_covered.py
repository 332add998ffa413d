"""What is left to transformers, what is refused, and checkpoints that contradict their config."""

import contextlib

import pytest
import torch
import transformers as tf

from tests.support import formats, fsdp, jobs, packers, zero3
from tests.support.checkpoints import checkpoint
from tests.support.checks import our_warnings
from tests.support.formats import edited, published
from tests.support.ranks import have, ranks, require, require_engine

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(autouse=True)
def zero3_is_installed():
    require_engine("zero3")


def load(path, engine=True, **options):
    """What came of it, and quantshard's warnings."""
    with our_warnings() as messages, zero3.configured() if engine else contextlib.nullcontext():
        try:
            model = tf.AutoModelForCausalLM.from_pretrained(path, **options)
            outcome = sorted({type(module).__name__ for module in model.modules()}), jobs.bits_of(model)
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}"
    return outcome, messages


def assert_stock_with_a_warning(path, named, alone=False, **options):
    """The stock load may itself fail, for want of a package."""
    outcomes, messages = zip(*ranks().run(load, path, seconds=60, **options), strict=True)
    # compressed-tensors' own load hangs where it finds a process group.
    stock = [load(path, engine=False)] * 2 if alone else ranks("stock").run(load, path, seconds=60, **options)
    assert list(outcomes) == [outcome for outcome, _ in stock]
    assert [len(each) for each in messages] == [1, 0]
    assert named in messages[0][0]


SPARSE = {"sparsity_config": {"format": "sparse-24-bitmask", "targets": ["Linear"]}}
THREE_BITS = {"config_groups": {"g": {"targets": ["Linear"], "weights": {"num_bits": 3, "group_size": 32}}}}


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("gptq", {"bits": 3}, "3-bit GPTQ"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ's marlin layout"),
        ("gptq", {"is_marlin_format": True}, "GPTQ's marlin layout"),
        ("gptq", {"dynamic": {"+:.*mlp.*": {"bits": 3}}}, "3-bit GPTQ"),
        ("awq", {"version": "GEMV"}, "AWQ's gemv layout"),
        ("int4", {"format": "marlin-24"}, "marlin-24 layout"),
        ("int4", THREE_BITS, "int3 by group"),
        ("float8", SPARSE, "sparse-24-bitmask sparsity"),
    ],
)
def test_a_variant_is_named_and_loads_the_stock_way(name, settings, named):
    assert_stock_with_a_warning(edited(published(name), **settings), named, alone=name not in ("awq", "gptq"))


def test_compressed_tensors_own_load_does_not_hang_on_several_ranks():
    pytest.importorskip("compressed_tensors")
    path = edited(published("int4", "qwen3_moe"), run_compressed=False)
    assert_stock_with_a_warning(path, "compressed-tensors with dequantize=True", alone=True)


def test_dequantize_stays_stock():
    config = tf.FineGrainedFP8Config(dequantize=True)
    assert_stock_with_a_warning(published("fp8-128", "wide"), "FP8 with dequantize=True", quantization_config=config)


def test_quantizing_to_fp8_while_loading_stays_stock():
    require("transformers>=5")
    config = tf.FineGrainedFP8Config(modules_to_not_convert=["model", "lm_head"])
    assert_stock_with_a_warning(checkpoint(), "quantizing to FP8 while loading", quantization_config=config)


def test_awqs_scaled_activations_are_not_dropped():
    path = edited(published("awq"), lambda t: t.update({"model.layers.0.mlp.act_fn.scales": torch.ones(192)}))
    assert_stock_with_a_warning(path, "as in model.layers.0.mlp.act_fn.scales")


@pytest.mark.parametrize("name", ["awq", "fp8-tensor"])
def test_a_load_without_an_engine_stays_stock(name):
    ours, theirs = (ranks(way, 1).run(load, published(name), engine=False) for way in ("patched", "stock"))
    assert ours == theirs


def test_compressed_tensors_own_load_works_on_several_ranks_without_an_engine():
    pytest.importorskip("compressed_tensors")
    path = published("int4")
    assert ranks().run(load, path, engine=False, seconds=60) == [load(path, engine=False)] * 2


def test_one_id_skips_it():
    path = published("fp8-tensor")
    (outcome, messages), _ = ranks().run(load, path, patches={"skip": ["shard_quantized_checkpoints"]})
    assert outcome == ranks("stock").run(load, path)[0][0]
    assert "shard_quantized_checkpoints is not applied" in messages[0]


@pytest.mark.gpu
def test_mics_is_refused_on_a_gpu():
    for error, _ in ranks().run(load_with_mics, published("fp8-128", "wide")):
        assert error.startswith("UnsupportedSetupError: On a GPU, MiCS") and "zero_hpz_partition_size" in error


@pytest.mark.skipif(torch.cuda.is_available(), reason="MiCS is refused there")
def test_an_engines_objection_leads_to_the_stock_load():
    (modules, _), messages = ranks().run(load_with_mics, published("fp8-128", "wide"))[0]
    assert "PackedLinear" not in modules
    assert [("with MiCS" in message) for message in messages] == [True]


def load_with_mics(path):
    with zero3.configured(mics_shard_size=2):
        return load(path, engine=False)


def errors_of(path, **options):
    return [outcome for outcome, _ in ranks().run(load, path, **options)]


def test_strict_mode_refuses_a_variant():
    for error in errors_of(edited(published("gptq"), bits=3), patches={"strict": True}):
        assert error.startswith("UnsupportedSetupError: strict mode") and "3-bit GPTQ" in error


def test_online_transforms_are_refused():
    rotation = {"config_groups": {"u": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}
    for error in errors_of(edited(published("int4"), transform_config=rotation)):
        assert error.startswith("UnsupportedSetupError") and "rotates activations" in error


def test_a_stock_load_that_would_leave_a_weight_random_is_refused():
    def rename(tensors):
        tensors["lm_head.compressed"] = tensors.pop("lm_head.weight")

    for error in errors_of(edited(published("fp8-tensor"), rename, fmt="e5m2")):
        assert "lm_head.weight would be left at random values: transformers cannot read it" in error


def _drop(*suffixes):
    return lambda tensors: [tensors.pop(f"{UP}.{suffix}") for suffix in suffixes]


def _change(suffix, change):
    return lambda tensors: tensors.update({f"{UP}.{suffix}": change(tensors.get(f"{UP}.{suffix}"))})


@pytest.mark.parametrize(
    ("name", "edit", "settings", "message"),
    [
        ("awq", _drop("qzeros"), {}, f"{UP}.qzeros is missing"),
        ("awq", _drop("qweight", "qzeros", "scales"), {}, f"{UP}.weight would be left at random values"),
        ("awq", lambda tensors: tensors.pop("model.norm.weight"), {}, "model.norm.weight would be left at random"),
        ("awq", lambda tensors: tensors.pop("lm_head.weight"), {}, "lm_head.weight would be left at random"),
        ("awq", None, {"group_size": 64}, "down_proj.scales has shape (6, 64)"),
        ("awq", None, {"quant_method": "gptq", "zero_point": None}, "down_proj.qweight has shape"),
        ("awq", None, {"modules_to_not_convert": ["up_proj"]}, "up_proj.qweight belongs to a quantized layer"),
        ("awq", _change("weight", lambda _: torch.ones(192, 64)), {}, f"{UP}.weight is in the checkpoint, but"),
        ("gptq", None, {"bits": 8}, "down_proj.qweight has shape"),
        ("gptq", _change("g_idx", lambda groups: groups + 1), {}, f"{UP}.g_idx names groups outside"),
        ("gptq", _drop("g_idx"), {}, f"{UP}.g_idx is missing"),
        ("gptq", _change("bias", lambda _: torch.ones(192)), {}, f"{UP}.bias is not zero"),
        ("fp8", _drop("weight_scale_inv"), {}, f"{UP}.weight_scale_inv is missing"),
        ("fp8", _change("weight", torch.Tensor.bfloat16), {}, f"{UP}.weight is torch.bfloat16"),
        ("fp8", None, {"weight_block_size": [128, 128]}, "down_proj.weight_scale_inv has shape"),
        ("int4", _change("weight_shape", lambda shape: shape - 1), {}, f"{UP}.weight_shape is (191, 63)"),
        ("int4", None, {"ignore": ["re:.*up_proj"]}, "up_proj.weight_packed belongs to a quantized layer"),
        ("int4-zeros", _drop("weight_zero_point"), {}, f"{UP}.weight_zero_point is missing"),
        ("int8", _change("weight_zero_point", lambda _: torch.ones(192, 1).char()), {}, "zero_point is not zero"),
        ("nvfp4", _drop("weight_global_scale"), {}, f"{UP}.weight_global_scale is missing"),
        ("eetq", None, packers.VARIANTS["awq"][0], "q_proj.weight is in AWQ, but the checkpoint has no such layer"),
    ],
)
def test_a_tensor_that_contradicts_the_config_is_named(name, edit, settings, message):
    for error in errors_of(edited(published(name), edit, **settings)):
        assert message in error


def test_eetq_names_a_layer_that_it_cannot_take():
    require("transformers>=5")
    for error in errors_of(checkpoint(), quantization_config=tf.EetqConfig()):
        assert "down_proj.weight has 160 inputs" in error and "modules_to_not_convert" in error


def test_quantization_config_none_does_not_erase_the_checkpoints():
    outcome, messages = ranks().run(load, published("awq"), quantization_config=None)[0]
    assert (outcome[1], messages) == (formats.stored_bits(published("awq")), []), outcome


def stock_fp8_layer():
    from transformers.integrations.finegrained_fp8 import FP8Linear

    return torch.nn.Sequential(torch.nn.Linear(2, 128), FP8Linear(128, 128, (128, 128)).requires_grad_(False))


def shard_stock_fp8(dtype):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    fsdp.configure(2, efficient=False)
    fully_shard(stock_fp8_layer().to(jobs.DEVICE), mp_policy=MixedPrecisionPolicy(param_dtype=dtype))


def test_fsdp2_may_not_cast_stock_fp8_weights():
    require("transformers>=5")
    require_engine("fsdp2")
    ranks().run(shard_stock_fp8, None)
    for error in ranks().errors(shard_stock_fp8, torch.bfloat16):
        assert "drop their scales" in error


def start_zero3_on_stock_fp8():
    model = stock_fp8_layer()
    zero3.initialize(model, zero3.config())
    return model[1].weight.dtype


def test_zero3_keeps_stock_fp8_weights_or_refuses():
    require("transformers>=5")
    for outcome in ranks().attempt(start_zero3_on_stock_fp8):
        assert outcome == packers.E4M3 if have("deepspeed>=0.20") else "drop their scales" in outcome.error, outcome
