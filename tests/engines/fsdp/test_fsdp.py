"""A 4-bit model under FSDP1 and FSDP2, from the load to the trained weights."""

import copy
import itertools
import os

import peft
import pytest
import torch
from parameterized import parameterized

from tests.support import fsdp, jobs, memory
from tests.support.cases import cases
from tests.support.checkpoints import VOCABULARY, checkpoint, prequantized
from tests.support.checks import assert_trains_alike
from tests.support.ranks import ranks, require

VERSIONS = [1, 2]


@pytest.fixture(autouse=True)
def accelerate_has_fsdp2():
    require("accelerate>=1.6")


def load_both(path, **settings):
    expected = jobs.bits_of(jobs.load(path, **settings))
    fsdp.configure(2)
    model = jobs.load(path, **settings)
    assert all("<share" in repr(parameter) for parameter in model.parameters())
    assert jobs.bits_of(model) == expected


@cases(
    "kind, layout, settings",
    fast=[("odd", "single", {"storage": "uint8", "double": True}), ("tied", "bin", {}), ("mixtral", "single", {})],
    slow=[
        ("opt", "sharded", {"quant_type": "fp4"}),
        ("gpt2", "single", {}),
        ("t5", "single", {"auto": "AutoModelForSeq2SeqLM"}),
        ("remote", "single", {"trust_remote_code": True}),
    ],
    rest=[("llava", "single", {"auto": "LlavaForConditionalGeneration"})],
)
def test_a_sharded_load_has_the_bits_of_an_unsharded_one(kind, layout, settings):
    ranks(world=3).run(load_both, checkpoint(kind, layout), **settings)


def train(path, version, load=None, lora=None, before=None, **options):
    def build():
        model = jobs.load(path, **(load or {}))
        torch.manual_seed(0)
        return jobs.add_lora(BEFORE[before](model) or model, **(lora or {}))

    return fsdp.train_both(build, version, **options)


BEFORE = {
    None: lambda model: None,
    "resize": lambda model: model.resize_token_embeddings(VOCABULARY + 6) and None,
    "reentrant": lambda model: jobs.enable_checkpointing(model, "reentrant"),
    "nonreentrant": lambda model: jobs.enable_checkpointing(model, "nonreentrant"),
    "kbit": lambda model: peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False),
    "deepcopy": copy.deepcopy,
}


@cases(
    "version, world, kind, double",
    fast=[(1, 3, "odd", True), (2, 3, "odd", True)],
    slow=[(1, 2, "odd", False), (2, 2, "odd", False)],
    among=itertools.product(VERSIONS, [2, 3], ["llama", "odd"], [False, True]),
)
def test_any_shape_and_world(version, world, kind, double):
    load = {"storage": "uint8", "double": double}
    assert_trains_alike(ranks(world=world).run(train, checkpoint(kind), version, load))


def test_fsdp2_on_one_rank():
    assert_trains_alike(ranks(world=1).run(train, checkpoint(), 2))


@cases(
    "version, storage, precision",
    fast=[(1, "uint8", "bf16"), (1, "float32", "no"), (2, "float16", "bf16")],
    slow=[(1, "float16", "bf16"), (2, "uint8", "no"), (2, "float32", "bf16")],
    among=itertools.product(VERSIONS, ["uint8", "float16", "bfloat16", "float32"], ["no", "bf16"]),
)
def test_every_storage_dtype(version, storage, precision):
    outcomes = ranks().run(train, checkpoint(), version, {"storage": storage}, mixed_precision=precision)
    assert_trains_alike(outcomes, exact=precision == "no")


TRAINING = {
    "reentrant": {"before": "reentrant"},
    "nonreentrant": {"before": "nonreentrant"},
    "deepcopy": {"before": "deepcopy"},
    "kbit": {"before": "kbit", "lora": {"dtype": "float32"}},
    "resize": {"before": "resize", "lora": {"modules_to_save": ["embed_tokens", "lm_head"]}},
    "modules_to_save": {"lora": {"modules_to_save": ["lm_head"]}},
    "olora": {"lora": {"init_lora_weights": "olora"}},
    "full_load": {"efficient": False},
    "cpu_offload": {"cpu_offload": True},
    "unsharded_scales": {"patches": {"skip": ["fsdp_shard_scales"]}},
    "full_reads": {"patches": {"skip": ["read_own_share"]}},
}


@cases(
    "version, name",
    fast=[
        (1, "reentrant"),
        (1, "kbit"),
        (1, "unsharded_scales"),
        (2, "nonreentrant"),
        (2, "resize"),
        (2, "cpu_offload"),
    ],
    slow=[(1, "modules_to_save"), (1, "olora"), (1, "full_load"), (2, "deepcopy"), (2, "full_reads")],
    among=itertools.product(VERSIONS, TRAINING),
)
def test_training(version, name):
    options = TRAINING[name]
    if options.get("cpu_offload") and not torch.cuda.is_available():
        pytest.skip("offloading pins memory, which needs a GPU")
    assert_trains_alike(ranks().run(train, checkpoint(), version, **options))


@cases(
    "version, kind",
    fast=[(1, "tied"), (1, "prequantized"), (2, "opt")],
    slow=[(1, "opt"), (2, "tied"), (2, "prequantized")],
)
def test_other_checkpoints(version, kind):
    path, load = (prequantized(double=True), {"bits": None}) if kind == "prequantized" else (checkpoint(kind), None)
    assert_trains_alike(ranks().run(train, path, version, load))


def test_dora_under_fsdp2():
    assert_trains_alike(ranks().run(train, checkpoint(), 2, lora={"use_dora": True}))


@parameterized.expand(["no", "bf16"])
def test_fsdp1_with_original_parameters(precision):
    outcomes = ranks().run(
        train, checkpoint(), 1, {"storage": "uint8"}, use_orig_params=True, mixed_precision=precision
    )
    assert_trains_alike(outcomes, exact=precision == "no")


def test_fsdp1_mixed_precision_after_the_upcast_for_kbit_training():
    options = {"before": "kbit", "lora": {"dtype": "float32"}, "mixed_precision": "bf16"}
    assert_trains_alike(ranks().run(train, checkpoint(), 1, **options), exact=False)


def held_until_the_adapter_is_added(path):
    size = memory.model_bytes(jobs.load(path))
    before = memory.live_bytes()
    fsdp.configure(2)
    model = peft.prepare_model_for_kbit_training(jobs.load(path))
    model = jobs.add_lora(model, r=1, modules_to_save=["lm_head"])
    assert model.get_input_embeddings().weight.dtype == torch.float32
    assert sum("<share" not in repr(parameter) for parameter in model.parameters()) == 4 * 8  # Only LoRA's.
    return (memory.live_bytes() - before) / size


def test_parameters_stay_sharded_through_casts_and_copies():
    assert max(ranks(world=4).run(held_until_the_adapter_is_added, checkpoint("deep"))) < 0.3


def train_hybrid(path, version, announced):
    from accelerate import ParallelismConfig
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    reference = jobs.add_lora(jobs.load(path))
    size, expected = memory.model_bytes(reference), jobs.train_plainly(reference)
    before = memory.live_bytes()
    fsdp.configure(version)
    if announced and version == 1:
        os.environ.update(FSDP_SHARDING_STRATEGY="HYBRID_SHARD", LOCAL_WORLD_SIZE="2")
    elif announced:
        accelerator = fsdp.accelerator(2, parallelism=ParallelismConfig(dp_replicate_size=2, dp_shard_size=2))
    model = jobs.add_lora(jobs.load(path))
    held = (memory.live_bytes() - before) / size
    if version == 2 and announced:
        model = fsdp.prepare(accelerator, model)[0]
    else:  # Direct calls, as TRL makes for a reference model.
        mesh = init_device_mesh(jobs.DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
        if version == 2:
            torch.distributed.fsdp.fully_shard(model, mesh=mesh)
        else:
            options = {"device_id": torch.empty(0, device=jobs.DEVICE).device, "use_orig_params": True}
            model = FullyShardedDataParallel(model, None, ShardingStrategy.HYBRID_SHARD, device_mesh=mesh, **options)
    assert fsdp.is_sharded(model)
    return held, (jobs.train_plainly(model), expected)


@cases("version, announced", fast=[(1, False), (2, True)], slow=[(1, True), (2, False)])
def test_hybrid_sharding_and_direct_calls(version, announced):
    outcomes = ranks(world=4).run(train_hybrid, checkpoint(), version, announced)
    assert [held for held, _ in outcomes] == pytest.approx([0.5 if announced else 0.25] * 4, abs=0.08)
    assert_trains_alike(losses for _, losses in outcomes)


def new_head(path):
    torch.manual_seed(0)
    expected = jobs.load(path, auto="AutoModelForSequenceClassification").score.weight
    accelerator = fsdp.accelerator(2)
    torch.manual_seed(accelerator.process_index)
    model = fsdp.prepare(accelerator, jobs.load(path, auto="AutoModelForSequenceClassification"))[0]
    return model.score.weight.full_tensor().equal(expected)


def test_a_new_head_has_rank_0s_values_even_if_a_shard_is_empty():
    assert ranks(world=3).run(new_head, checkpoint()) == [True] * 3


def never_prepared(path):
    def run(model):
        return jobs.loss_of(model).item(), model.generate(jobs.batch()["input_ids"], max_new_tokens=3).tolist()

    expected = run(jobs.load(path))
    fsdp.configure(2)
    model = jobs.load(path)
    with pytest.warns(match=r"quantshard.disabled\(\)"):
        return run(model) == expected


def test_a_model_that_is_never_prepared_still_runs():
    assert ranks().run(never_prepared, checkpoint()) == [True] * 2


def edit_embeddings(path):
    def edit(model):
        weight = model.get_input_embeddings().weight
        weight.data[-2:] = weight.data[:-2].mean(dim=0)
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.data)
        model.model.norm.weight = torch.nn.Parameter(model.model.norm.weight)
        model.model.layers[0].input_layernorm.to(torch.float32).bfloat16()
        return jobs.add_lora(model)

    return fsdp.train_both(lambda: edit(jobs.load(path)), 2)


def test_a_script_may_edit_a_weight_before_prepare():
    assert_trains_alike(ranks().run(edit_embeddings, checkpoint()))


def load_alone_and_then_together(path):
    fsdp.configure(2)
    with pytest.warns(match="not sharded") if torch.distributed.get_rank() == 0 else torch.no_grad():
        jobs.on_rank0(jobs.load, path, device_map={"": "meta" if jobs.DEVICE == "cpu" else "cpu"})
    return "<share" in repr(jobs.load(path).lm_head.weight)


@pytest.mark.rest
def test_an_unsharded_load_on_one_rank_does_not_disturb_the_next():
    assert ranks().run(load_alone_and_then_together, checkpoint(), seconds=60) == [True] * 2


def load_8bit(path):
    fsdp.configure(2)
    jobs.load(path, bits=8)


def test_8bit_is_refused_before_any_weight_is_read():
    group = ranks()
    for error in group.errors(load_8bit, checkpoint()):
        assert "Use load_in_4bit=True, or DeepSpeed ZeRO-3" in error
    assert "Loading weights" not in group.output


def load_with_distributed_config(path):
    from transformers.distributed import DistributedConfig

    jobs.load(path, distributed_config=DistributedConfig(fsdp_size=2))


def test_distributed_config_is_refused():
    require("transformers>=5.27")
    for error in ranks().errors(load_with_distributed_config, checkpoint()):
        assert "before they were quantized" in error
