"""Only some ranks' batches have images, video or audio (QwenLM/Qwen3-VL#346, hiyouga/LlamaFactory#5714)."""

import numpy
import pytest
import torch
import torch.distributed as dist

from tests.support import engines, jobs, multimodal, nvme, traffic, trainers
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, have, ranks, require, require_engine, scratch, shows_fault

SCHEDULES = {
    "llava": ["i|", "|", "|i", "i|i", "|", "i|"],
    "llava_next": ["i|", "|i", "|", "i|i"],
    "qwen2_5_vl": ["iv|", "i|v", "|", "v|iv"],
    "qwen3_vl": ["iv|", "i|v", "|", "v|iv"],
    "qwen2_audio": ["a|", "|", "|a", "a|a"],
}
LIMITS = ("max_reuse_distance", "max_live_parameters", "prefetch_bucket_size")
PREFETCH = {"zero": {f"stage3_{limit}": 10**6 for limit in LIMITS} | {"stage3_param_persistence_threshold": 256}}


def collectives_inside_the_tower(path):
    """All ranks have an image here. One without would miss these collectives, and wait in another."""
    with engines.under("fsdp2", efficient=False) as wrap:
        model, _ = wrap(multimodal.build("qwen2_5_vl", path, "text"))
        tower, counts = next(each for name, each in model.named_modules() if name.endswith("visual")), []
        with traffic.Collectives() as seen:
            tower.register_forward_pre_hook(lambda *args: counts.append(seen.count), prepend=True)
            tower.register_forward_hook(lambda *args: counts.append(seen.count))
            model(**multimodal.batch("qwen2_5_vl", "i", 0))
    return counts[1] - counts[0]


@cases("way", fast=[way for (way,) in each_way()])
def test_a_tower_makes_no_collective_that_another_rank_could_miss(way):
    require_engine("fsdp2")
    counts = ranks(way).run(collectives_inside_the_tower, multimodal.folder("qwen2_5_vl"))
    assert all(counts) if shows_fault(way, "mixed_modalities") else not any(counts)


def gathered_in_towers(model):
    """The names of the towers' parameters that this rank holds in full, except those that ZeRO-3 always keeps."""
    return [
        name
        for name, each in model.named_parameters()
        if "language_model" not in name and "lm_head" not in name
        if not (each.ds_persist or each.numel() == 0 if hasattr(each, "ds_id") else hasattr(each, "placements"))
    ]


def train_both(engine, kind, path, adapted, options, schedule):
    expected = multimodal.unsharded(kind, path, adapted, schedule, **options)
    trainer = multimodal.make_trainer(engine, kind, path, adapted, schedule, **options)
    if options.get("do_eval"):
        trainer.evaluate()
    trainer.train()
    trainers.assert_engine(trainer, engine)
    assert not gathered_in_towers(trainer.model)
    adapter = multimodal.adapter_of(trainer.model)
    losses = [*trainers.losses(trainer), trainer.evaluate()["eval_loss"]]
    tokens = multimodal.own_tokens(trainer.model, multimodal.batches(kind, schedule)[0])
    return (losses, adapter, tokens), expected


def require_model(engine, kind):
    require_engine(engine)
    if engine == "fsdp2" and "llava" in kind and have("transformers>=5") and have("accelerate<1.16"):
        pytest.skip("accelerate looks for CLIP's text layers in this model, unpatched too")
    if kind == "llava" and have("transformers==4.46.*"):
        pytest.skip("this release's model fails on a batch without an image, unsharded too")


def assert_as_unsharded(engine, kind, adapted, options, schedule=None, patches=None):
    require_model(engine, kind)
    schedule = schedule or SCHEDULES[kind]
    group = ranks(world=schedule[0].count("|") + 1)
    arguments = engine, kind, multimodal.folder(kind), adapted, options, schedule
    for (losses, adapter, tokens), expected in group.run(train_both, *arguments, patches=patches, seconds=90):
        assert losses == pytest.approx(expected[0], abs=3e-4)
        numpy.testing.assert_allclose(adapter, expected[1], atol=2e-5)
        assert tokens == expected[2]


@cases(
    "engine,kind,adapted,options",
    fast=[
        ("zero3", "qwen3_vl", "all", {"checkpointing": "plain", "accumulation": 2, **PREFETCH}),
        ("fsdp2", "llava", "all", {}),
    ],
    slow=[
        ("zero3", "llava", "text", {}),
        ("zero3", "llava", "all", {}),
        ("zero3", "qwen2_audio", "all", {"checkpointing": "reentrant"}),
        ("zero3", "llava_next", "all", PREFETCH),
        ("fsdp2", "qwen3_vl", "all", {"checkpointing": "reentrant", "accumulation": 2}),
        ("fsdp2", "qwen2_5_vl", "text", {"checkpointing": "plain"}),
    ],
    rest=[
        ("zero3", "llava", "all", {"checkpointing": "reentrant", "accumulation": 2}),
        ("zero3", "qwen2_5_vl", "text", {"checkpointing": "plain"}),
        ("zero3", "qwen2_5_vl", "all", {"checkpointing": "reentrant"}),
        ("zero3", "qwen2_5_vl", "all", {"do_eval": True, **PREFETCH}),
        ("fsdp2", "qwen2_5_vl", "all", {"do_eval": True}),
        ("fsdp2", "llava", "text", {}),
        ("fsdp2", "llava_next", "all", {"checkpointing": "plain"}),
        ("fsdp2", "qwen2_audio", "all", {"accumulation": 2}),
        ("fsdp2", "qwen3_vl", "all", {"checkpointing": "plain"}),
    ],
)
def test_trainer_trains_evaluates_and_generates_as_unsharded(engine, kind, adapted, options):
    assert_as_unsharded(engine, kind, adapted, options)


@cases("engine", fast=[], slow=["zero3", "fsdp2"])
def test_only_the_towers_are_trained_on_three_ranks(engine):
    assert_as_unsharded(engine, "qwen3_vl", "towers", {}, ["iv||v", "||i"])


@cases("engine", fast=[], slow=["fsdp2"], rest=["zero3"])
def test_trl_with_its_chunked_loss(engine):
    pytest.importorskip("trl", minversion="1")
    assert_as_unsharded(engine, "qwen2_5_vl", "all", {"sft": True})


@cases("engine", fast=[], rest=["zero3", "fsdp2"])
def test_a_mixture_of_quantized_experts(engine):
    require("transformers>=5")
    assert_as_unsharded(engine, "qwen3_vl_moe", "all", {}, SCHEDULES["qwen3_vl"], {"quantize_experts": True})


def train_by_hand_with_replicas(path, schedule):
    from torch.distributed.fsdp import fully_shard

    expected = multimodal.unsharded("qwen2_5_vl", path, "all", schedule)
    model, steps = multimodal.build("qwen2_5_vl", path, "all"), multimodal.batches("qwen2_5_vl", schedule)
    first_tokens = multimodal.own_tokens(model, steps[0])
    mesh = dist.init_device_mesh(jobs.DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
    inner = model.get_base_model().model
    for module in (*inner.visual.blocks, inner.visual, *inner.language_model.layers, model):
        fully_shard(module, mesh=mesh)
    assert multimodal.own_tokens(model, steps[0]) == first_tokens
    optimizer = torch.optim.SGD(jobs.trainable(model), lr=0.05)
    for rows in steps:
        model.train()(**rows[dist.get_rank()]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    numpy.testing.assert_allclose(multimodal.adapter_of(model), expected[1], atol=2e-5)
    assert multimodal.own_tokens(model, steps[0]) == expected[2]


@pytest.mark.rest
def test_a_hand_written_loop_in_which_only_one_replica_has_media():
    require_engine("fsdp2")
    schedule = ["i|||", "|||", "||v|iv"]
    ranks(world=4).run(train_by_hand_with_replicas, multimodal.folder("qwen2_5_vl"), schedule, seconds=90)


@pytest.mark.slow
def test_zero3_that_gathers_by_module():
    assert_as_unsharded("zero3", "llava", "all", PREFETCH, patches={"skip": ["zero3_gather_by_layer"]})


def train_in_bfloat16(engine, path, options):
    schedule = SCHEDULES["qwen2_5_vl"]
    expected = multimodal.unsharded("qwen2_5_vl", path, "all", schedule)[0]
    trainer = multimodal.make_trainer(engine, "qwen2_5_vl", path, "all", schedule, bf16=True, **options)
    trainer.train()
    trainers.assert_engine(trainer, engine)
    return trainers.losses(trainer), expected[:-1]


@cases(
    "engine,options",
    fast=[],
    slow=[
        ("zero3", {"zero": {"offload_param": {"device": "cpu"}}}),
        ("fsdp2", {"fsdp_config": {"activation_checkpointing": True}}),
    ],
)
def test_mixed_precision(engine, options):
    require_engine(engine)
    for losses, expected in ranks().run(
        train_in_bfloat16, engine, multimodal.folder("qwen2_5_vl"), options, seconds=90
    ):
        assert losses == pytest.approx(expected, abs=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_on_a_gpu(engine):
    assert_as_unsharded(engine, "qwen3_vl", "all", {"checkpointing": "plain", **PREFETCH})


def gradients_of_two_passes(engine, path, schedule):
    """As in preference tuning: two forward passes, one without the adapter or gradients, and one backward pass."""

    def loss_of(model, base, rows):
        loss = sum(model(**row).loss for row in rows)
        with torch.no_grad(), base.disable_adapter():
            weight = model(**rows[0]).loss
        return loss * weight

    steps, reference = multimodal.batches("llava", schedule), multimodal.build("llava", path, "all")
    (sum(loss_of(reference, reference, rows) for rows in zip(*steps, strict=True)) / len(steps[0])).backward()
    with engines.under(engine) as wrap:
        base = multimodal.build("llava", path, "all")
        model, backward = wrap(base)
        backward(loss_of(model, base, [rows[dist.get_rank()] for rows in steps]))
    assert not gathered_in_towers(base)
    for ours, theirs in zip(jobs.trainable(base), jobs.trainable(reference), strict=True):
        if engine == "zero3":  # It has a gradient for every parameter.
            expected = torch.zeros_like(theirs) if theirs.grad is None else theirs.grad
            gradient = model.optimizer.get_fp32_grad_for_param(ours)
        else:
            expected, gradient = theirs.grad, None if ours.grad is None else ours.grad.full_tensor()
        torch.testing.assert_close(gradient, expected, atol=1e-4, rtol=1e-3)


@cases(
    "engine,schedule",
    fast=[],
    slow=[("zero3", ["i|", "|"]), ("fsdp2", ["|", "|i"]), ("fsdp2", ["|", "|"])],
    rest=[("zero3", ["|", "|"]), ("zero3", ["|i", "i|"]), ("fsdp2", ["|i", "i|"])],
)
def test_gradients_of_several_passes_are_the_unsharded_ones(engine, schedule):
    require_model(engine, "llava")
    require("transformers>=4.57")
    ranks().run(gradients_of_two_passes, engine, multimodal.folder("llava"), schedule, seconds=90)


def train(engine, kind, path, schedule, **options):
    trainer = multimodal.make_trainer(engine, kind, path, "text", schedule, **options)
    trainer.train()
    trainers.assert_engine(trainer, engine)
    return trainers.losses(trainer)


@pytest.mark.rest
def test_fsdp1_trains_on_batches_that_are_alike():
    require("transformers>=5")
    job = train, "fsdp1", "qwen2_5_vl", multimodal.folder("qwen2_5_vl"), ["i|v", "|"]
    assert ranks().run(*job) == ranks().run(*job, patches={"skip": ["mixed_modalities"]})


@pytest.mark.slow
def test_parameters_on_nvme_are_refused():
    nvme.require()
    job = train, "zero3", "llava", multimodal.folder("llava"), ["i|"]
    errors = ranks().errors(*job, zero=nvme.settings(scratch()), seconds=600)
    assert all("Offload them to the CPU" in error for error in errors)


@cases(
    "engine,kind,cause",
    fast=[("fsdp1", "qwen2_5_vl", "Use FSDP2 or ZeRO-3")],
    slow=[("zero3", "mllama", "cross_attn")],
    rest=[("fsdp2", "mllama", "cross_attn")],
)
def test_what_cannot_work_is_refused_on_all_ranks(engine, kind, cause):
    require_engine(engine)
    require("transformers>=5" if engine == "fsdp1" else "transformers")  # Older ones need a GPU for FSDP1.
    for error in ranks().errors(train, engine, kind, multimodal.folder(kind), ["i|"], seconds=90):
        assert error.startswith("UnsupportedSetupError: The ranks' batches differ") and cause in error


def pass_embeddings(path):
    with engines.under("zero3") as wrap:
        model, _ = wrap(multimodal.build("llava", path, "text"))
        inputs = multimodal.batch("llava", "i" * dist.get_rank(), 0)
        model(inputs_embeds=torch.zeros(*inputs.pop("input_ids").shape, 64, device=jobs.DEVICE), **inputs)


@pytest.mark.slow
def test_media_with_embeddings_in_place_of_ids_is_refused():
    require("deepspeed")
    assert all("Pass input_ids" in error for error in ranks().errors(pass_embeddings, multimodal.folder("llava")))


def collectives_of_a_text_step(engine, path, is_multimodal):
    with engines.under(engine) as wrap:
        text_model = not is_multimodal and jobs.add_lora(
            jobs.load(path, storage="float32", dtype="float32"), "float32"
        )
        model, backward = wrap(text_model or multimodal.build("llava", path, "text"))
        with traffic.Collectives() as seen:
            backward(jobs.loss_of(model))
    return seen.count, seen.gathers


@cases(
    "engine,kind",
    fast=[],
    slow=[("zero3", "llama"), ("fsdp2", "llava")],
    rest=[("fsdp2", "llama"), ("zero3", "llava")],
)
def test_text_costs_a_text_model_nothing_and_a_multimodal_one_an_all_reduce(engine, kind):
    require_model(engine, kind)
    arguments = collectives_of_a_text_step, engine, checkpoint(kind), kind == "llava"
    (count, gathers), _ = ranks().run(*arguments)
    assert ranks().run(*arguments, patches={"skip": ["mixed_modalities"]})[0] == (count - (kind == "llava"), gathers)
