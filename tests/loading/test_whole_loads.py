"""A quantized model that reaches an engine unsharded gives one warning with advice, or an error in strict mode."""

import contextlib
import copy
import os

import pytest
import torch
import transformers as tf
from parameterized import parameterized
from torch.distributed.device_mesh import init_device_mesh

from tests.support import fsdp, jobs, memory, zero3
from tests.support.checkpoints import checkpoint
from tests.support.checks import our_warnings
from tests.support.formats import published
from tests.support.ranks import fresh_cpu_ranks, ranks, require, require_engine, scratch

STRICT = {"strict": True}


def hand_over(model, engine):
    if engine in ("zero3", "zero2"):
        import deepspeed

        optimizer = torch.optim.SGD(jobs.trainable(model), lr=0.05)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=zero3.config(stage=int(engine[-1])))
    if engine == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    if engine == "replicas":
        mesh = init_device_mesh(jobs.DEVICE, (2, 1), mesh_dim_names=("replicate", "shard"))
        return fsdp.by_hand(model, 2, mesh=mesh)
    if engine == "no_shard":
        return fsdp.by_hand(model, 1, sharding_strategy=torch.distributed.fsdp.ShardingStrategy.NO_SHARD)
    return fsdp.by_hand(model, int(engine[-1]))


def load_first(path, engine, is_meant=False):
    import quantshard

    with our_warnings() as at_the_load, quantshard.disabled() if is_meant else contextlib.nullcontext():
        model = jobs.add_lora(jobs.load(path))
    with our_warnings() as at_the_engine:
        for each in (copy.deepcopy(model), model):
            hand_over(each, engine)
    return at_the_load, at_the_engine


@parameterized.expand([("zero3", "zero3_init_flag"), ("fsdp1", "cpu_ram_efficient"), ("fsdp2", "load_shares")])
def test_rank_0_warns_once_and_says_what_to_change(engine, advice):
    require_engine(engine)
    (at_the_load, (message,)), others = ranks().run(load_first, checkpoint(), engine)
    assert advice in message
    assert (at_the_load, others) == ([], ([], []))
    for error in ranks().errors(load_first, checkpoint(), engine, patches=STRICT):
        assert error.startswith("UnsupportedSetupError: strict mode")
        assert advice in error


@parameterized.expand(
    [("ddp", False), ("zero2", False), ("no_shard", False), ("replicas", False), ("zero3", True), ("fsdp1", True)]
)
def test_replication_and_an_intended_full_load_give_no_warning(engine, is_meant):
    require_engine({"zero2": "zero3", "replicas": "fsdp2"}.get(engine, engine))
    for patches in (None, STRICT):
        assert ranks().run(load_first, checkpoint(), engine, is_meant, patches=patches) == [([], [])] * 2


def replicate_shards(path):
    fsdp.configure(2)
    model = jobs.add_lora(jobs.load(path))
    with our_warnings() as messages:
        hand_over(model.to(torch.device(jobs.DEVICE, 0)), "ddp")  # As Trainer does.
    return messages


def test_a_sharded_load_that_ends_up_under_ddp_is_reported():
    require_engine("fsdp2")
    for messages in ranks().run(replicate_shards, checkpoint()):
        assert "runs under DDP" in messages[0]
    for error in ranks().errors(replicate_shards, checkpoint(), patches=STRICT):
        assert "strict mode: this model was loaded in shards" in error


def load_sharded(path, engine):
    with our_warnings() as messages:
        if engine == "zero3":
            zero3.train_both(lambda: jobs.add_lora(jobs.load(path)))
        else:
            fsdp.train_both(lambda: jobs.add_lora(jobs.load(path)), int(engine[-1]))
    return messages


@parameterized.expand(["zero3", "fsdp1", "fsdp2"])
def test_a_sharded_job_is_quiet_and_passes_strict_mode(engine):
    require_engine(engine)
    assert ranks().run(load_sharded, checkpoint(), engine, patches=STRICT) == [[], []]


@parameterized.expand([("zero3", "zero3_partition_on_load"), ("fsdp1", "fsdp_shard_on_load")])
def test_the_warning_names_a_skipped_patch(engine, patch_id):
    require_engine(engine)
    require("transformers>=5" if engine == "fsdp1" and jobs.DEVICE == "cpu" else "transformers")
    (message,), others = ranks().run(load_sharded, checkpoint(), engine, patches={"skip": [patch_id]})
    assert f"{patch_id} is not applied (named in skip=)" in message
    assert others == []


def load_under_a_launcher(path, variables):
    """The warnings or the error of a load, and the bytes of tensors that it made."""
    from quantshard import UnsupportedSetupError

    os.environ.update(variables)
    with our_warnings() as messages:
        try:
            model = jobs.load(path)
        except UnsupportedSetupError as error:
            messages.append(str(error))
            model = error  # Its traceback keeps whatever was loaded.
    held = memory.live_bytes()
    del model
    return messages, held


@parameterized.expand(
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}, "zero3_init_flag"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}, "cpu_ram_efficient_loading"),
    ]
)
def test_the_launchers_variables_give_the_warning_before_any_weight_is_read(variables, advice):
    require_engine("zero3" if "zero3" in advice else "fsdp1")
    ((message,), full), (others, _) = ranks().run(load_under_a_launcher, checkpoint("deep"), variables)
    assert advice in message
    assert others == []
    for (error,), held in ranks().run(load_under_a_launcher, checkpoint("deep"), variables, patches=STRICT):
        assert error.startswith("strict mode")
        assert held < full / 20


def load_after_the_arguments(path, folder, strategy):
    arguments = tf.TrainingArguments(folder, fsdp=strategy, fsdp_config={"version": 1}, use_cpu=jobs.DEVICE == "cpu")
    with our_warnings() as messages:
        jobs.load(path)
    del arguments
    return len(messages)


@parameterized.expand([("full_shard", [1, 0]), ("no_shard", [0, 0])])
def test_training_arguments_with_fsdp_give_the_warning_at_the_load(strategy, warnings):
    assert ranks().run(load_after_the_arguments, checkpoint(), scratch(), strategy) == warnings


def load_unsharded_in_the_second_pair(path):
    mesh = init_device_mesh(jobs.DEVICE, (2, 2), mesh_dim_names=("pairs", "shard"))["shard"]
    with our_warnings() as messages:
        if torch.distributed.get_rank() >= 2:
            fsdp.by_hand(jobs.add_lora(jobs.load(path)), 2, mesh=mesh)
    return len(messages)


@pytest.mark.rest
def test_in_a_group_without_rank_0_its_first_rank_warns():
    require_engine("fsdp2")
    assert ranks(world=4).run(load_unsharded_in_the_second_pair, checkpoint()) == [0, 0, 1, 0]


def run_before_the_engine(path):
    with zero3.configured():
        jobs.loss_of(jobs.load(path))


def test_strict_mode_refuses_to_unshard_a_model_for_a_forward_pass():
    require_engine("zero3")
    for error in ranks().errors(run_before_the_engine, checkpoint(), patches=STRICT):
        assert "strict mode: a sharded model runs without its engine" in error


def replace_a_weight(path, how):
    """The warnings for a move to the rank's own device, and for then replacing one layer's weight."""
    with zero3.configured():
        with our_warnings() as in_place:
            layer = jobs.load(path).model.layers[0].mlp.up_proj.to(jobs.DEVICE)
        with our_warnings() as replaced:
            if how == "move":
                layer.cpu()
            else:
                weight = dict(layer.named_parameters())["weight"]
                weight.data = weight.data.clone()
    return in_place, replaced


@pytest.mark.parametrize("how", ["assign", pytest.param("move", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["nf4", "gptq"])
def test_replacing_a_quantized_shard_warns_and_strict_mode_refuses_it(name, how):
    require_engine("zero3")
    path, cause = checkpoint() if name == "nf4" else published(name), "this replaces a quantized weight's shard"
    for in_place, replaced in ranks().run(replace_a_weight, path, how):
        assert not in_place
        assert [cause in message for message in replaced] == [True]
    for error in ranks().errors(replace_a_weight, path, how, patches=STRICT):
        assert f"strict mode: {cause}" in error


def patch_after_the_load(path):
    import quantshard

    model = jobs.add_lora(jobs.load(path))
    quantshard.apply_patches()
    with our_warnings() as messages:
        hand_over(model, "fsdp1")
    return messages


def test_the_warning_says_that_the_patches_came_after_the_load():
    with fresh_cpu_ranks("stock") as group:
        (message,), others = group.run(patch_after_the_load, checkpoint())
    assert "Call quantshard.apply_patches() before the load" in message
    assert others == []


def give_shards_to_an_unpatched_fsdp(path):
    import quantshard

    with our_warnings() as messages:
        with quantshard.load_shares():
            model = jobs.add_lora(jobs.load(path))
        loss = jobs.loss_of(fsdp.by_hand(model, 2)).item()
    return messages, loss == jobs.loss_of(jobs.add_lora(jobs.load(path))).item()


def test_an_fsdp_whose_patch_is_off_gets_full_weights():
    require_engine("fsdp2")
    patches = {"skip": ["fsdp2_packed_weights"]}
    ((message,), right), others = ranks().run(give_shards_to_an_unpatched_fsdp, checkpoint(), patches=patches)
    assert "fsdp2_packed_weights is not applied" in message
    assert others == ([], right)
    assert right or jobs.DEVICE == "cuda"  # There FSDP2 corrupts packed weights without that patch.


def test_strict_mode_fails_at_once_where_no_engine_would_shard():
    import quantshard

    with pytest.raises(quantshard.UnsupportedSetupError, match="no load would be sharded"):
        quantshard.apply_patches(skip=["zero3_partition_on_load", "fsdp_shard_on_load"], strict=True)
    assert "applied" not in {entry.state for entry in quantshard.status().values()}
