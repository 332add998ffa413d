"""A checkpoint that comes quantized is read and held at 1/N, and trains as its 16-bit twin does."""

import contextlib
import copy
import functools
import io
import itertools
import weakref

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as tf
from safetensors.torch import save_file

from tests.support import engines, formats, fsdp, jobs, memory, nvme, packers, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike, our_warnings
from tests.support.formats import FORMATS, published
from tests.support.ranks import UNFUSED, ranks, require_engine, require_modules_to_save, scratch

ENGINES = ["zero3", "fsdp1", "fsdp2"]


def under(engine, efficient=True):
    settings = {} if engine == "zero3" else {"efficient": efficient, "mixed_precision": "bf16"}
    return engines.under(engine, "bfloat16", **settings)


def gradients(model, engine):
    if engine == "zero3":
        from deepspeed.utils import safe_get_full_grad

        return [safe_get_full_grad(parameter) for parameter in jobs.trainable(model)]
    found = [parameter.grad for parameter in jobs.trainable(model)]
    return [each.to_local() if engine == "fsdp2" else each for each in found]


def logits_and_gradients(path, engine, is_twin):
    """The twin goes under the same engine, so that the two are rounded alike. Each rank has other tokens."""
    twin = jobs.load(path) if is_twin else None
    with under(engine, efficient=not is_twin) as take:
        with our_warnings() as warnings:
            model = jobs.add_lora(twin or jobs.load(path), "float32", target_modules="all-linear")
        assert not warnings, warnings
        model, backward = take(model)
    output = model(**jobs.batch(dist.get_rank()), use_cache=False)
    backward(output.loss)
    flat = torch.cat([each.flatten().float() for each in gradients(model, engine)])
    return output.logits.detach().float().cpu().numpy(), flat.cpu().numpy()


@cases(
    "name, engine, world",
    fast=[("awq", "zero3", 3), ("gptq", "fsdp2", 2), ("fp8", "fsdp1", 2), ("mixed", "fsdp2", 3), ("eetq", "zero3", 1)],
    slow=[("awq", "fsdp1", 3), ("gptq", "fsdp1", 1), ("fp8", "fsdp2", 1), ("mixed", "zero3", 2), ("eetq", "fsdp2", 2)],
    among=itertools.product(FORMATS, ENGINES, [1, 2, 3]),
)
def test_logits_and_gradients_match_the_twins_under_mixed_precision(name, engine, world):
    require_engine(engine)
    run = functools.partial(ranks(world=world).run, logits_and_gradients, published(name, "plain"), engine)
    outcomes = run(is_twin=False), run(is_twin=False, patches=UNFUSED), run(is_twin=True, patches=UNFUSED)
    for on_a_rank in zip(*outcomes, strict=True):
        for fused, actual, expected in zip(*on_a_rank, strict=True):
            assert ((fused - expected) ** 2).sum() <= 0.05**2 * (expected**2).sum()
            assert abs(expected).max() > 0
            is_transposed = name in ("awq", "gptq")  # A matmul then sums in another order.
            assert abs(actual - expected).max() <= (0.03 * abs(expected).max() if is_transposed else 0)


def held_and_read(path, engine):
    before = memory.live_bytes()
    with under(engine) as take:
        jobs.load(path)  # Its imports read files too.
        with memory.bytes_read(path) as read:
            model = jobs.load(path)
        held = [memory.live_bytes() - before]
        assert jobs.bits_of(model) == formats.stored_bits(path)
        model, _ = take(jobs.add_lora(model, r=1))
        return read.total, [*held, memory.live_bytes() - before]


@cases(
    "name, engine",
    fast=[("awq", "fsdp2"), ("gptq", "fsdp1"), ("fp8", "zero3"), ("mixed", "fsdp1"), ("eetq", "zero3")],
    among=itertools.product(FORMATS, ENGINES),
)
def test_each_rank_reads_and_holds_a_third_of_the_packed_bytes(name, engine):
    require_engine(engine)
    size = formats.stored_bytes(path := published(name, "wide"))
    for read, held in ranks(world=3).run(held_and_read, path, engine):
        assert read / size / (2 if name == "eetq" else 1) == pytest.approx(1 / 3, abs=0.06)
        assert held[0] / size == pytest.approx(1 / 3, abs=0.01)
        assert held[1] / size == pytest.approx(1 / 3, abs=0.1)  # With the adapter, and the last collective's buffer.


def train(path, engine, checkpointing=None, dtype="bfloat16", **settings):
    def build():
        model = jobs.load(path, dtype=dtype)
        jobs.enable_checkpointing(model, checkpointing)
        return jobs.add_lora(model, dtype, target_modules="all-linear")

    if engine == "zero3":
        return zero3.train_both(build, dtype, **settings)
    return fsdp.train_both(build, int(engine[-1]), **settings)


@cases(
    "name",
    fast=["gptq-8bit-v2", "fp8-e8m0", "float8-block", "eetq-saved"],
    slow=["awq-channel", "gptq-12", "fp8-tensor", "fp8-e8m0-bytes", "int4-ordered", "int8-packed", "int8-zeros"],
    among=[name for name in packers.VARIANTS if name != "mxfp4"],
)
def test_every_variant_loads_and_trains(name):
    require_engine("zero3")
    assert_trains_alike(ranks().run(train, published(name), "zero3"), exact=False)


@cases(
    "name, engine, options",
    fast=[
        ("gptq", "fsdp1", {"checkpointing": "reentrant"}),
        ("mixed", "zero3", {"checkpointing": "plain", "offload_param": {"device": "cpu"}}),
    ],
    slow=[
        ("awq", "zero3", {"checkpointing": "reentrant"}),
        ("eetq", "fsdp1", {"use_orig_params": True, "dtype": "float32"}),
        ("awq", "fsdp2", {"checkpointing": "reentrant", "dtype": "float16"}),
        ("gptq", "zero3", {"stage3_param_persistence_threshold": 10**6}),
        ("fp8", "zero3", {"zero_hpz_partition_size": 2}),
    ],
    rest=[("fp8", "fsdp2", {"checkpointing": "plain"})],
)
def test_other_settings(name, engine, options):
    require_engine(engine)
    assert_trains_alike(ranks().run(train, published(name), engine, **options), exact=False)


@pytest.mark.parametrize("skipped", ["read_own_share", "zero3_gather_by_layer"])
@pytest.mark.parametrize("name", ["gptq", "eetq"])
def test_without_another_patch(name, skipped):
    require_engine("zero3")
    assert_trains_alike(ranks().run(train, published(name), "zero3", patches={"skip": [skipped]}), exact=False)


@pytest.mark.slow
def test_parameters_on_nvme():
    require_engine("zero3")
    nvme.require()
    outcomes = ranks().run(train, published("gptq", "swapped"), "zero3", seconds=600, **nvme.settings(scratch()))
    assert_trains_alike(outcomes, exact=False)


def train_by_hand(path):
    import quantshard

    expected = jobs.train_plainly(jobs.add_lora(jobs.load(path).to(jobs.DEVICE)))
    with quantshard.load_shares():
        model = tf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    assert all("<share" in repr(parameter) for parameter in model.parameters())
    return jobs.train_plainly(fsdp.by_hand(jobs.add_lora(model), 2)), expected


def test_a_script_that_calls_fsdp_itself():
    require_engine("fsdp2")
    assert_trains_alike(ranks().run(train_by_hand, published("mixed")), exact=False)


def decoded_weights_alive_after_forward(path, engine):
    from quantshard.nn.weights import quantized_weights
    from quantshard.patching import patcher

    with under(engine) as take:
        model, backward = take(jobs.add_lora(jobs.load(path), target_modules="all-linear"))
    storages = []

    def note(dequantize, *args):
        storages.append(weakref.ref((matrix := dequantize(*args)).untyped_storage()))
        return matrix

    with contextlib.ExitStack() as stack:
        for weight in quantized_weights(model):
            stack.enter_context(patcher.wrapping(weight.packing, "dequantize", note))
        before = memory.live_bytes()
        loss = jobs.loss_of(model)
        counts = len(storages), sum(each() is not None for each in storages), memory.live_bytes() - before
        backward(loss)
    return (*counts, len(storages))


@pytest.mark.parametrize("engine", ENGINES)
def test_nothing_decoded_or_gathered_is_kept_for_backward(engine):
    require_engine(engine)
    path = published("fp8", "deep")
    for decoded, alive, growth, in_all in ranks().run(decoded_weights_alive_after_forward, path, engine):
        assert (decoded, alive, in_all) == (56, 0, 2 * 56 - 3)  # The first projections' inputs need no gradient.
        assert growth < 0.6 * formats.stored_bytes(path)


def before_the_engine(path):
    twin = jobs.load(path)
    with zero3.configured():
        model = jobs.load(path)
    with pytest.raises(ValueError, match="would not open without quantshard"):
        torch.save(model, io.BytesIO())
    other = copy.deepcopy(model)
    assert all("<share" in repr(parameter) for parameter in other.parameters())
    with our_warnings() as warnings:
        assert jobs.loss_of(other).item() == pytest.approx(jobs.loss_of(twin.to(jobs.DEVICE)).item(), abs=0.02)
    assert "runs without its engine" in warnings[0]

    save_file(tensors := other.state_dict(), f"{scratch()}/whole.safetensors")
    other.load_state_dict({key: torch.zeros_like(value) for key, value in tensors.items()})
    assert jobs.bits_of(other) != formats.stored_bits(path)
    other.load_state_dict(model.state_dict())
    return jobs.bits_of(other)


@pytest.mark.parametrize("name", ["gptq", "fp8"])
def test_before_the_engine_it_can_be_copied_run_and_given_a_state_dict(name):
    require_engine("zero3")
    assert ranks().run(before_the_engine, published(name)) == [formats.stored_bits(published(name))] * 2


ADAPTERS = {
    "dora": lambda **shared: peft.LoraConfig(use_dora=True, **shared),
    "rslora": lambda **shared: peft.LoraConfig(use_rslora=True, modules_to_save=["lm_head"], **shared),
    "adalora": lambda **shared: peft.AdaLoraConfig(total_step=10, init_lora_weights=False, **shared),
    "ia3": lambda **shared: peft.IA3Config(feedforward_modules=["down_proj"], **shared),
    "vera": lambda **shared: peft.VeraConfig(r=8, **shared),
    "pissa": lambda **shared: peft.LoraConfig(init_lora_weights="pissa", **shared),
    "loha": lambda **shared: peft.LoHaConfig(**shared),
}


def train_adapter(path, kind):
    def build():
        model = peft.prepare_model_for_kbit_training(jobs.load(path, dtype="float32"), False)
        torch.manual_seed(0)
        return peft.get_peft_model(model, ADAPTERS[kind](target_modules=["q_proj", "down_proj"])).train()

    return zero3.train_both(build, "float32", steps=2)


@cases("kind", fast=["dora"], slow=["adalora", "ia3", "vera"], rest=["rslora"])
def test_other_adapters(kind):
    require_engine("zero3")
    if kind == "rslora":
        require_modules_to_save()
    for losses, twins in ranks().run(train_adapter, published("awq"), kind):
        assert losses == pytest.approx(twins, abs=1e-4)
        assert losses[1] != losses[0]


@pytest.mark.parametrize(("kind", "named"), [("pissa", "init_lora_weights='pissa'"), ("loha", "LoHaConfig")])
def test_an_adapter_that_needs_the_matrix_is_refused(kind, named):
    require_engine("zero3")
    for error in ranks().errors(train_adapter, published("awq"), kind):
        assert error.startswith(f"UnsupportedSetupError: {named} reads or rewrites")


def merge(path):
    with zero3.configured():
        jobs.add_lora(jobs.load(path)).merge_and_unload()


def test_merging_is_refused():
    require_engine("zero3")
    for error in ranks().errors(merge, published("fp8")):
        assert "cannot be merged into FP8 weights" in error


def load_as(path, auto, **options):
    twin = jobs.load(path, auto=auto, **options).to(jobs.DEVICE)
    with zero3.configured(), our_warnings():
        model = jobs.load(path, auto=auto, **options)
        ids = jobs.batch()["input_ids"]
        torch.testing.assert_close(model.base_model(ids)[0], twin.base_model(ids)[0], atol=0.1, rtol=0.05)
    return sum(type(module).__name__ == "PackedLinear" for module in model.modules())


@pytest.mark.parametrize(
    ("auto", "options", "layers"),
    [("AutoModel", {}, 14), ("AutoModelForSequenceClassification", {"num_hidden_layers": 1}, 7)],
)
def test_other_heads_and_fewer_layers(auto, options, layers):
    require_engine("zero3")
    assert ranks().run(load_as, published("awq"), auto, **options) == [layers] * 2


def load_and_save(path, folder, auto="AutoModelForCausalLM", **options):
    with zero3.configured():
        model = jobs.load(path, auto=auto, **options)
        model.save_pretrained(folder)
    return sum(type(module).__name__ == "PackedLinear" for module in model.modules())


def test_keys_that_transformers_renames_are_found_and_written_back():
    require_engine("zero3")
    path, folder = published("gptq", "llava"), scratch()
    assert any(key.startswith("language_model.model.") for key in formats.stored_bits(path))
    assert ranks().run(load_and_save, path, folder, "AutoModelForImageTextToText") == [26] * 2
    assert formats.bits_in(folder) == formats.stored_bits(path)


def test_tensors_that_training_does_not_use_are_written_back():
    require_engine("zero3")

    def add(tensors):
        tensors["model.layers.0.self_attn.k_scale"] = torch.tensor(0.5)
        tensors["model.layers.0.mlp.up_proj.input_scale"] = torch.tensor([0.25])
        tensors["model.layers.0.mlp.up_proj.weight_zero_point"] = torch.zeros(192, 1, dtype=packers.E4M3)
        tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(192, dtype=torch.half)

    path, folder = formats.edited(published("float8"), add), scratch()
    ranks().run(load_and_save, path, folder)
    assert formats.bits_in(folder) == formats.bits_in(path)


@pytest.mark.parametrize("name", ["fp8-e8m0", "fp8-tensor", "int4-ordered"])
def test_rare_dtypes_and_shapes_are_written_back(name):
    require_engine("zero3")
    ranks().run(load_and_save, published(name), folder := scratch())
    assert formats.bits_in(folder) == formats.stored_bits(published(name))


@pytest.mark.parametrize("layout", ["sharded", "bin"])
def test_other_files(layout):
    require_engine("zero3")
    ranks().run(load_and_save, formats.in_files(published("gptq"), layout), folder := scratch())
    assert formats.bits_in(folder) == formats.stored_bits(published("gptq"))


def test_a_config_of_the_same_kind_may_be_passed():
    require_engine("zero3")
    config = tf.GPTQConfig(bits=4, backend="auto_trainable")
    assert ranks().run(load_and_save, published("gptq"), scratch(), quantization_config=config) == [14] * 2


def test_eetq_leaves_the_modules_that_its_config_names():
    require_engine("zero3")
    config = tf.EetqConfig(modules_to_not_convert=["lm_head", "down_proj"])
    assert ranks().run(load_and_save, published("eetq"), scratch(), quantization_config=config) == [12] * 2


def compress_and_save(path, folder):
    """With compressed-tensors' own presets, packers and config writer."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    presets = {"W4A16_ASYM": "re:.*q_proj", "FP8_DYNAMIC": "re:.*k_proj", "W8A8": "re:.*v_proj", "NVFP4": "Linear"}
    groups = {name: preset_name_to_scheme(name, [target]) for name, target in presets.items()}
    model = tf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, parameter in model.named_parameters():
        if name.endswith(("_scale", "q_proj.weight_zero_point")):
            parameter.data.copy_((1 + torch.rand(parameter.shape)) * (2**-6 if name.endswith("t_scale") else 1.5))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def weights_of(path, is_ours):
    with zero3.configured() if is_ours else contextlib.nullcontext():
        model = tf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    if not is_ours:
        model.hf_quantizer.compressor.decompress_model(model)
    layers = [module for name, module in model.named_modules() if name.endswith("_proj")]
    return [jobs.digest(layer.weight.clone()) for layer in layers]


def test_a_checkpoint_that_compressed_tensors_wrote_decodes_as_stock_and_opens_there_once_saved():
    pytest.importorskip("compressed_tensors")
    require_engine("zero3")
    path, saved = scratch(), scratch()
    compress_and_save(checkpoint("wide"), path)
    ranks().run(load_and_save, path, saved, bits=None)
    assert formats.bits_in(saved) == formats.bits_in(path)
    assert ranks().run(weights_of, path, True)[0] == weights_of(saved, is_ours=False)
