"""A set-up that would fail, hang or train something else is refused at the start, with advice."""

import peft
import pytest
import torch

from tests.support import engines, experts, fsdp, jobs, steps, zero3
from tests.support.checkpoints import checkpoint
from tests.support.ranks import fresh_cpu_ranks, ranks, require, require_engine, scratch

QV = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
ADAPTERS = {
    "adalora": lambda: peft.AdaLoraConfig(total_step=10, **QV),
    "cpt": lambda: peft.CPTConfig(task_type="CAUSAL_LM", cpt_token_ids=[5], cpt_mask=[1], cpt_tokens_type_mask=[1]),
    "dora": lambda: peft.LoraConfig(use_dora=True, init_lora_weights=False, **QV),
    "embedding": lambda: peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False),
    "quantized_module": lambda: peft.LoraConfig(modules_to_save=["mlp"], **QV),
    "vera": lambda: peft.VeraConfig(r=4, **QV),
}


@pytest.fixture(autouse=True)
def peft_has_these_adapters_on_the_cpu():
    require("peft>=0.18")


def assert_refused(advice, case, *args, **kwargs):
    for error in ranks().errors(case, *args, **kwargs):
        assert error.startswith("UnsupportedSetupError") and advice in error, error


def adapted(path, kind, dtype="bfloat16", **options):
    model = jobs.load(path, dtype=dtype, storage="uint8")
    torch.manual_seed(0)
    return peft.get_peft_model(model, ADAPTERS[kind](), **options).train()


def take_a_step(path, kind, engine, settings, **options):
    with engines.under(engine, "bfloat16", **settings) as take:
        model, backward = take(adapted(path, kind, **options))
        backward(jobs.loss_of(model))


@pytest.mark.parametrize(
    ("kind", "engine", "settings", "advice"),
    [
        ("dora", "fsdp1", {"mixed_precision": "bf16"}, "Use FSDP2 or ZeRO-3"),
        ("embedding", "fsdp1", {}, "use_orig_params=True"),
        ("vera", "fsdp1", {}, "use_orig_params=True"),
        ("adalora", "fsdp1", {}, "Use LoRA, or ZeRO-3"),
        ("adalora", "fsdp2", {}, "Use LoRA, or ZeRO-3"),
        ("cpt", "fsdp1", {}, "Use ZeRO-3"),
        ("cpt", "fsdp2", {}, "Use ZeRO-3"),
        ("quantized_module", "fsdp2", {}, "llm_int8_skip_modules"),
    ],
)
def test_an_adapter_that_the_engine_cannot_train(kind, engine, settings, advice):
    require_engine(engine)
    assert_refused(advice, take_a_step, checkpoint(), kind, engine, settings)


def test_vera_with_a_float32_adapter_under_zero3():
    require("deepspeed>=0.20")  # Older releases cast its projections too.
    assert_refused("autocast_adapter_dtype=False", take_a_step, checkpoint(), "vera", "zero3", {})
    ranks().run(take_a_step, checkpoint(), "vera", "zero3", {}, autocast_adapter_dtype=False)


def train_under_fsdp1(path, kind, **options):
    return fsdp.train_both(lambda: adapted(path, kind, "float32"), 1, **options)


@pytest.mark.parametrize(("kind", "use_orig_params"), [("dora", False), ("embedding", True), ("vera", True)])
def test_fsdp1_trains_those_adapters_in_supported_settings(kind, use_orig_params):
    for losses, reference in ranks().run(train_under_fsdp1, checkpoint(), kind, use_orig_params=use_orig_params):
        assert losses == pytest.approx(reference, abs=1e-4) and losses[1] < losses[0]


def train_adalora(path, prunes=False):
    """The largest relative error of a trained tensor. The loss includes AdaLoRA's regularizer."""
    jobs.train_plainly(unsharded := adapted(path, "adalora", "float32"), 3)
    with zero3.configured(dtype="float32") as config:
        zero3.train(zero3.initialize(model := adapted(path, "adalora", "float32"), config), 3)
        if prunes:
            model.base_model.update_and_allocate(3)
        with jobs.gathered(jobs.trainable(model)):
            pairs = zip(jobs.trainable(model), jobs.trainable(unsharded), strict=True)
            return max(((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in pairs)


def test_adalora_under_zero3_is_the_unsharded_adapter_but_cannot_be_pruned():
    require("deepspeed>=0.20")  # Before, its regularizer fails in backward, unpatched too.
    assert max(ranks().run(train_adalora, checkpoint())) < 1e-4
    assert_refused("update_and_allocate", train_adalora, checkpoint(), prunes=True)


def start_on_routed_experts(path, engine, **settings):
    model = steps.qlora(path, dtype="float32", target_modules=["q_proj", "v_proj"])
    if engine == "fsdp1":
        fsdp.prepare(fsdp.accelerator(1, efficient=False), model)
    else:
        zero3.initialize(model, zero3.config("float32", **settings))


def test_adapters_on_routed_experts_under_fsdp1():
    assert_refused("Use FSDP2 or ZeRO-3", start_on_routed_experts, checkpoint("remote_experts"), "fsdp1")


@pytest.mark.parametrize("option", ["offload_param", "zenflow"])
def test_routed_experts_where_zero3_gathers_by_module(option):
    require("deepspeed>=0.20")
    nvme = {"offload_param": {"device": "nvme", "nvme_path": scratch()}}
    zenflow = {"zenflow": {"topk_ratio": 0.1}, "offload_optimizer": {"device": "cpu"}}
    settings = nvme if option == "offload_param" else zenflow
    assert_refused("leaf_module", start_on_routed_experts, checkpoint("remote_experts"), "zero3", **settings)


def train_experts_without_named_layers(path):
    def build():
        model = steps.qlora(path, dtype="float32", target_modules=["q_proj", "v_proj"])
        model.get_base_model()._no_split_modules = None
        return model

    losses = []
    with zero3.configured(dtype="float32") as config:
        engine = zero3.initialize(build(), config)
        for step in range(2):
            engine.backward(loss := steps.routed_loss(engine, step, torch.distributed.get_rank()))
            engine.step()
            losses.append(loss.item())
    return losses, steps.routed_reference(build(), 2)


def test_routed_experts_train_in_a_model_that_names_no_layers():
    require("deepspeed")
    for losses, reference in ranks().run(train_experts_without_named_layers, checkpoint("remote_experts")):
        assert losses == pytest.approx(reference, abs=1e-4)


def train_everything(path, engine):
    """A forward pass is allowed, as for a reference model."""
    with engines.under(engine, "bfloat16", **{"use_orig_params": True} if engine == "fsdp1" else {}) as take:
        model, backward = take(experts.load(path, "bfloat16"))
        loss = model(**jobs.batch()).loss
        with pytest.raises(ValueError) as caught:
            backward(loss)
    return loss.item(), str(caught.value)


@pytest.mark.parametrize("engine", ["zero3", "fsdp1", "fsdp2"])
def test_full_fine_tuning_beside_packed_experts(engine):
    require_engine(engine)
    for loss, error in ranks().run(train_everything, experts.source("mxfp4", "gpt_oss"), engine):
        assert loss < 10 and "stay packed in MXFP4" in error and "dequantize=True" in error


def load_tensor_parallel(path, way):
    from transformers.distributed import DistributedConfig

    jobs.load(path, **{"tp_size": 2} if way == "tp_size" else {way: DistributedConfig(tp_size=2)})


@pytest.mark.parametrize("way", ["tp_size", "distributed_config"])
def test_transformers_tensor_parallelism(way):
    require("transformers>=5.27")
    with fresh_cpu_ranks() as group:
        for error in group.errors(load_tensor_parallel, checkpoint(), way):
            assert error.startswith("UnsupportedSetupError: Tensor parallelism cannot split")


def start_autotp(path, is_configured_first):
    with zero3.configured() as config:
        config["tensor_parallel"] = {"autotp_size": 2}
        if is_configured_first:
            from transformers.integrations.deepspeed import HfDeepSpeedConfig

            keep_alive = HfDeepSpeedConfig(config)  # noqa: F841
            jobs.load(path)
    zero3.initialize(jobs.add_lora(jobs.load(path)), config | {"zero_optimization": {"stage": 1}})


@pytest.mark.parametrize("is_configured_first", [True, False])
def test_deepspeeds_tensor_parallelism(is_configured_first):
    require("deepspeed>=0.17")
    with fresh_cpu_ranks() as group:
        for error in group.errors(start_autotp, checkpoint(), is_configured_first):
            assert error.startswith("UnsupportedSetupError: DeepSpeed's tensor parallelism")
        assert "loaded whole" not in group.output
