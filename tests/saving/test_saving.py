"""Every way of saving, under every engine, writes what an unsharded run writes, or raises and writes nothing."""

import contextlib
import functools
import importlib
import io
import itertools
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as tf
from parameterized import parameterized
from safetensors.torch import load_file

from tests.support import adapters, formats, fsdp, jobs, trainers, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.failures import files_limited_to
from tests.support.ranks import ranks, require, require_modules_to_save, scratch

ENGINES = ["zero3", "fsdp1", "fsdp2"]
KINDS = [*adapters.CONFIGS, *adapters.LOADED]
ADAPTER = "adapter_model.safetensors"


def torch_state_dict(model):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))


def with_accelerates_state_dict(trainer, folder):
    state_dict = trainer.accelerator.get_state_dict(trainer.model_wrapped)
    trainer.model.save_pretrained(folder, is_main_process=dist.get_rank() == 0, state_dict=state_dict)


def on_rank0_alone(trainer, folder):
    state_dict = trainer.accelerator.get_state_dict(trainer.model_wrapped)
    if dist.get_rank() == 0:
        trainer.model.save_pretrained(folder, state_dict=state_dict)


WAYS = {
    "trainer": lambda trainer, folder: trainer.save_model(folder),
    "save_pretrained": lambda trainer, folder: trainer.model.save_pretrained(folder),
    "accelerate": with_accelerates_state_dict,
    "accelerate_on_rank0": on_rank0_alone,
    "torch": lambda trainer, folder: trainer.model.save_pretrained(folder, state_dict=torch_state_dict(trainer.model)),
    "own": lambda trainer, folder: trainer.model.save_pretrained(folder, state_dict=trainer.model.state_dict()),
}


def train_and_save(path, folder, engine, kind, start, ways, **options):
    options = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "bf16": False, **options}
    options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 2, **options}
    torch.backends.cudnn.allow_tf32 = False  # For the LSTM, as all is float32.
    trainer = adapters.trainer(path, folder, engine, kind, start, **options)
    trainer.train()
    trainers.assert_engine(trainer, engine)
    refusals = {}
    for way in ways:
        try:
            WAYS[way](trainer, f"{folder}/{way}")
        except ValueError as error:
            refusals[way] = str(error)
        dist.barrier()
    return refusals, trainers.losses(trainer), adapters.loss(trainer.model_wrapped, kind).item()


def start_of(kind):
    return unsharded(adapters.LOADED[kind]) if kind in adapters.LOADED else None


@functools.cache
def unsharded(kind, path=None):
    folder = scratch()
    _, losses, _ = ranks("stock", 1).run(
        train_and_save, path or checkpoint("whole_blocks"), folder, None, kind, start_of(kind), ["trainer"]
    )[0]
    assert losses[1] < losses[0]
    return f"{folder}/trainer"


def assert_saves_alike(engine, kind, ways, path=None, **options):
    folder, expected, path = (
        scratch(),
        load_file(f"{unsharded(kind, path)}/{ADAPTER}"),
        path or checkpoint("whole_blocks"),
    )
    outcomes = ranks().run(train_and_save, path, folder, engine, kind, start_of(kind), ways, seconds=60, **options)
    refused = {"own"} & set(ways) if engine == "zero3" else set()  # ZeRO-3's own state dict has empty tensors.
    for refusals, _, _ in outcomes:
        assert refusals.keys() == refused, refusals
    for way in [*ways, "checkpoint-2"]:
        if way in refused:
            assert not Path(folder, way).exists()
            continue
        torch.testing.assert_close(
            load_file(f"{folder}/{way}/{ADAPTER}"),
            expected,
            atol=1e-4,
            rtol=0,
            msg=lambda text, way=way: f"{way}: {text}",
        )
        loss = ranks("stock", 1).run(adapters.reloaded_loss, path, kind, f"{folder}/{way}")[0]
        assert loss == pytest.approx(outcomes[0][2], abs=1e-4), way


@cases(
    "engine, kind",
    fast=[("zero3", "added_tokens"), ("fsdp1", "prefix_and_head"), ("fsdp2", "modules_to_save")],
    slow=[
        ("zero3", "lora"),
        ("zero3", "trainable_tokens"),
        ("zero3", "prefix_and_head"),
        ("zero3", "loaded_by_transformers"),
        ("fsdp1", "added_tokens"),
        ("fsdp1", "cartridge"),
        ("fsdp1", "loaded_by_peft"),
        ("fsdp2", "new_head"),
        ("fsdp2", "prompt"),
        ("fsdp2", "p_tuning"),
    ],
    among=itertools.product(ENGINES, KINDS),
)
def test_every_way_of_saving(engine, kind):
    require("deepspeed", "transformers>=5")
    if engine == "zero3" and "head" in kind:
        require_modules_to_save()
    assert_saves_alike(engine, kind, list(WAYS))


@cases(
    "name, engine, kind",
    fast=[("awq", "zero3", "lora")],
    slow=[
        ("eetq", "fsdp1", "lora"),
        ("mixed", "fsdp2", "prefix"),
        ("gptq", "fsdp2", "loaded_by_transformers"),
        ("fp8", "zero3", "added_tokens"),
    ],
    rest=[
        ("awq", "fsdp1", "new_head"),
        ("gptq", "fsdp1", "lora"),
        ("fp8", "fsdp2", "lora"),
        ("mixed", "zero3", "lora"),
    ],
)
def test_every_way_of_saving_in_each_format(name, engine, kind):
    """Stock libraries load the adapter onto the twin."""
    require("deepspeed")
    assert_saves_alike(engine, kind, list(WAYS), formats.published(name))


@cases(
    "engine, kind, options",
    fast=[
        ("zero3", "added_tokens", {"zero": {"stage3_gather_16bit_weights_on_model_save": False}}),
        ("fsdp2", "added_tokens", {"fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}),
    ],
    slow=[
        ("zero3", "added_tokens", {"zero": {"offload_param": {"device": "cpu"}}}),
        ("zero3", "prefix", {"zero": {"stage3_param_persistence_threshold": 10**4}}),
        ("fsdp1", "added_tokens", {"fsdp_config": {"use_orig_params": True}}),
        ("fsdp1", "added_tokens", {"fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}),
        ("fsdp2", "lora", {"fsdp_config": {"activation_checkpointing": True}}),
    ],
    rest=[
        ("zero3", "loaded_by_transformers", {"zero": {"stage3_gather_16bit_weights_on_model_save": False}}),
        ("fsdp2", "prefix", {"fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}),
        ("fsdp2", "modules_to_save", {"fsdp_config": {"reshard_after_forward": False}}),
    ],
)
def test_other_settings(engine, kind, options):
    require("deepspeed", "transformers>=5")
    assert_saves_alike(engine, kind, ["trainer", "save_pretrained"], **options)


def save_adapter(path, folder, how):
    from torch.distributed.fsdp import FullyShardedDataParallel

    if how == "rank_1_cannot_tell_of_the_resize":
        path = shutil.copytree(path, f"{folder}/base{dist.get_rank()}")
    version = 1 if how in ("summoned", "replicated") else 2
    accelerator = fsdp.accelerator(version, **({"sharding_strategy": "NO_SHARD"} if how == "replicated" else {}))
    model = adapters.build(path, "added_tokens")
    if how == "replicated":
        accelerator.state.fsdp_plugin.auto_wrap_policy = peft.utils.other.fsdp_auto_wrap_policy(model)
        wrapped = accelerator.prepare(model)
        return jobs.on_rank0(model.save_pretrained, folder)
    wrapped = fsdp.prepare(accelerator, model)[0]
    if how == "summoned":
        with FullyShardedDataParallel.summon_full_params(wrapped):
            return jobs.on_rank0(model.save_pretrained, folder)
    if how == "rank_1_cannot_tell_of_the_resize" and dist.get_rank() == 1:
        Path(path, "config.json").unlink()
    model.save_pretrained(folder, state_dict=None)


@parameterized.expand(["summoned", "replicated", "none_on_all_ranks", "rank_1_cannot_tell_of_the_resize"])
def test_other_ways_to_save_under_fsdp(how):
    require("transformers>=5")
    folder, full = scratch(), scratch()
    ranks().run(save_adapter, checkpoint(), folder, how, seconds=60)
    ranks("stock", 1).run(save_untrained, checkpoint(), full)
    torch.testing.assert_close(load_file(f"{folder}/{ADAPTER}"), load_file(f"{full}/{ADAPTER}"), atol=0, rtol=0)


def save_untrained(path, folder):
    adapters.build(path, "added_tokens").save_pretrained(folder)


def prepared(path, engine, **settings):
    """The model under its engine, what the engine returned, and how accelerate gets a state dict there."""
    if engine == "zero3":
        with zero3.configured() as config:
            model = jobs.load(path, **settings)
            wrapped = importlib.import_module("deepspeed").initialize(model=model, config=config)[0]
        return model, model, wrapped._zero3_consolidated_16bit_state_dict
    accelerator = fsdp.accelerator(int(engine[-1]))
    model = jobs.load(path, **settings)
    if engine == "fsdp1":
        wrapped = accelerator.prepare(model.requires_grad_(False))
    else:
        wrapped = fsdp.prepare(accelerator, model)[0]
    assert fsdp.is_sharded(wrapped)
    return model, wrapped, lambda: accelerator.get_state_dict(wrapped)


def save_base(path, folder, engine, **settings):
    jobs.on_rank0(jobs.load(path, **settings).save_pretrained, f"{folder}/unsharded")
    model, wrapped, accelerates_state_dict = prepared(path, engine, **settings)
    model.save_pretrained(f"{folder}/accelerate", state_dict=accelerates_state_dict())
    model.save_pretrained(f"{folder}/torch", state_dict=torch_state_dict(wrapped))
    if engine == "zero3":
        model.save_pretrained(f"{folder}/save_pretrained")
    else:
        with pytest.raises(ValueError, match="get_state_dict"):
            model.save_pretrained(f"{folder}/refused")
        with pytest.raises(ValueError, match="without its scales"):
            model.save_pretrained(f"{folder}/refused", state_dict={"model.layers.1.mlp.up_proj.weight": torch.ones(1)})
    dist.barrier()


def loss_of_base(folder):
    return jobs.loss_of(jobs.load(folder, bits=None)).item()


@cases(
    "engine, kind",
    fast=[("zero3", "tied"), ("fsdp1", "odd"), ("fsdp2", "odd")],
    among=itertools.product(ENGINES, ["odd", "tied"]),
)
def test_every_way_of_saving_the_quantized_base(engine, kind):
    require("deepspeed", "transformers>=5")
    folder = Path(scratch())
    ranks().run(save_base, checkpoint(kind), str(folder), engine, storage="uint8", double=True, seconds=60)
    saved = {
        way.name: (
            {key: jobs.digest(value) for key, value in load_file(way / "model.safetensors").items()},
            ranks("stock", 1).run(loss_of_base, str(way)),
        )
        for way in folder.iterdir()
    }
    ways = ["unsharded", "accelerate", "torch", *["save_pretrained"] * (engine == "zero3")]
    assert saved == dict.fromkeys(ways, saved["unsharded"])


def loss_under_zero3(path, **options):
    with zero3.configured():
        return jobs.loss_of(jobs.load(path, **options)).item()


@cases(
    "name, engine",
    fast=[("awq", "zero3"), ("gptq", "fsdp1"), ("fp8", "fsdp2"), ("mixed", "fsdp2"), ("eetq", "zero3")],
    among=itertools.product(formats.FORMATS, ENGINES),
)
def test_every_way_of_saving_a_published_base_writes_its_bytes_back(name, engine):
    require("deepspeed")
    path, folder = formats.published(name), Path(scratch())
    ranks().run(save_base, path, str(folder), engine, seconds=60)
    settings = json.loads(Path(path, "config.json").read_text()).get("quantization_config")
    for way in ["accelerate", "torch", *["save_pretrained"] * (engine == "zero3")]:
        assert formats.bits_in(folder / way) == formats.stored_bits(path), way
        saved = json.loads((folder / way / "config.json").read_text())["quantization_config"]
        assert saved == (settings or tf.EetqConfig().to_dict())
    assert ranks().run(loss_under_zero3, str(folder / "torch"), bits=None) == ranks().run(loss_under_zero3, path)


def save_without_transformers(path, folder, engine):
    if engine == "zero3":
        with zero3.configured() as config:
            zero3.initialize(jobs.load(path), config).save_16bit_model(folder)
    else:
        accelerator = fsdp.accelerator(int(engine[-1]), **({"use_orig_params": True} if engine == "fsdp1" else {}))
        model = fsdp.prepare(accelerator, jobs.load(path))[0]
        accelerator.save_model(model, folder)
        jobs.on_rank0(torch.save, accelerator.get_state_dict(model), f"{folder}/pytorch_model.bin")


@pytest.mark.parametrize(("name", "engine"), [*itertools.product(["awq", "fp8"], ENGINES)])
def test_the_engines_own_savers_write_every_part(name, engine):
    require("deepspeed")
    ranks().run(save_without_transformers, path := formats.published(name), folder := scratch(), engine, seconds=60)
    pickled = torch.load(f"{folder}/pytorch_model.bin")
    assert {key: jobs.digest(value) for key, value in pickled.items()} == formats.stored_bits(path)
    assert engine == "zero3" or formats.bits_in(folder) == formats.stored_bits(path)


def save_and_resume_engine(path, folder):
    with zero3.configured(stage3_param_persistence_threshold=4000) as config:
        first, second = (zero3.initialize(jobs.add_lora(jobs.load(path)), config, torch.optim.AdamW) for _ in range(2))
    zero3.train(first, 1)
    first.save_checkpoint(folder, "step")
    second.load_checkpoint(folder)
    assert zero3.train(second) == zero3.train(first)
    saved = torch.load(f"{folder}/step/zero_pp_rank_0_mp_rank_00_model_states.pt", weights_only=False)
    return [*saved["module"], *saved["frozen_param_fragments"], *saved["frozen_param_shapes"]]


@pytest.mark.parametrize("name", ["gptq", "fp8"])
def test_the_engines_checkpoint_resumes_and_has_no_packed_weight(name):
    require("deepspeed")
    for keys in ranks().run(save_and_resume_engine, formats.published(name), scratch()):
        assert [key for key in keys if "layernorm" in key]
        assert [key for key in keys if "_proj" in key and "lora" not in key and not key.endswith("bias")] == []


def load_torchs_state_dict_back(path, engine):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict

    _, model, _ = prepared(path, engine, storage="uint8")
    options = StateDictOptions(full_state_dict=True)
    with torch.no_grad():
        before = jobs.loss_of(model)
        set_model_state_dict(model, get_model_state_dict(model, options=options), options=options)
        assert jobs.loss_of(model) == before


@parameterized.expand(["fsdp1", "fsdp2"])
def test_a_state_dict_with_scales_loads_back(engine):
    require("transformers>=5")
    ranks().run(load_torchs_state_dict_back, checkpoint(), engine, seconds=60)


@pytest.mark.parametrize(("name", "engine"), [*itertools.product(["awq", "fp8"], ["fsdp1", "fsdp2"])])
def test_a_state_dict_of_a_published_base_loads_back(name, engine):
    ranks().run(load_torchs_state_dict_back, formats.published(name), engine, seconds=60)


def save_state(path, folder, version):
    accelerator = fsdp.accelerator(version, state_dict_type="FULL_STATE_DICT")
    fsdp.prepare(accelerator, jobs.add_lora(jobs.load(path)))
    accelerator.save_state(folder)
    dist.barrier()
    return sorted(torch.load(f"{folder}/pytorch_model_fsdp.bin"))


@parameterized.expand([1, 2])
def test_accelerates_training_state_has_only_keys_that_stock_fsdp_loads(version):
    require("transformers>=5")
    for keys in ranks().run(save_state, checkpoint(), scratch(), version):
        assert len(keys) == 29 and all(key.endswith(".weight") for key in keys)


@parameterized.expand([1, 2])
def test_accelerates_training_state_has_no_packed_weight(version):
    for keys in ranks().run(save_state, formats.published("fp8", "plain"), scratch(), version):
        assert len(keys) == 29 - 14


def save_onto_a_full_disk(path, folder, engine, way):
    args = trainers.arguments(engine, folder, max_steps=1, bf16=False)
    if way == "base":
        save = jobs.load(path).save_pretrained
    else:
        trainer = trainers.trainer(adapters.build(path, "added_tokens"), args)
        trainer.train()
        save = functools.partial(WAYS[way], trainer)
    save(f"{folder}/saved")
    before = {file: file.read_bytes() for file in Path(folder, "saved").glob("*.safetensors")}
    limit = files_limited_to(20_000) if dist.get_rank() == 0 else contextlib.nullcontext()
    # The log is a file too.
    with contextlib.redirect_stderr(io.StringIO()), limit, pytest.raises(Exception, match="too large") as caught:
        save(f"{folder}/saved")
    assert before and before == {file: file.read_bytes() for file in before}
    save(f"{folder}/again")
    return str(caught.value)


@cases(
    "engine, way",
    fast=[("zero3", "base"), ("fsdp2", "trainer")],
    slow=[("zero3", "trainer"), ("fsdp1", "save_pretrained")],
    among=[("zero3", "base"), *itertools.product(ENGINES, ["trainer", "save_pretrained"])],
)
def test_a_failed_write_raises_on_every_rank_and_keeps_the_earlier_save(engine, way):
    require("deepspeed", "transformers>=5")
    _, other = ranks().run(save_onto_a_full_disk, checkpoint(), scratch(), engine, way, seconds=60)
    assert other.startswith("rank 0 failed to save")


def collectives_of_a_save(path, folder):
    with zero3.configured():
        model = jobs.load(path)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model.save_pretrained(folder)
    return sum(event.name.startswith("c10d::") for event in profile.events()), len(list(model.parameters()))


def test_small_tensors_are_gathered_in_buckets():
    require("deepspeed")
    for collectives, tensors in ranks().run(collectives_of_a_save, checkpoint("deep"), scratch()):
        assert 0 < collectives <= 4 and tensors > 70
