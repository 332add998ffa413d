"""After TRL's weight sync, what vLLM has received is the trained policy."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file

from quantshard.sync.groups import with_groups
from tests.support import experts, formats, jobs, merging, trainers
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ranks, require, scratch
from tests.support.vllm_recorder import grpo

ENGINES = ("zero3", "fsdp2")
ON_STACKS = {"target_modules": ["v_proj"], "target_parameters": experts.STACKS}
QKV = ("q_proj", "k_proj", "v_proj")


class Run:
    """What vLLM had on rank 0 at each of three generations."""

    def __init__(self, engine, path, mode="server", patches=None, **options):
        require("trl>=1.20")
        self.folder = Path(scratch())
        group = ranks()
        (self.events, self.gathered), _ = group.run(
            grpo, engine, path, str(self.folder), mode, **options, patches=patches
        )
        self.output, self.trained = group.output, self.folder / "trained"
        self.generations = sorted((self.folder / "rank0").iterdir())
        self.sent = [load_file(each / "sent.safetensors") for each in self.generations]
        assert len(self.sent) == 3

    def assert_has_the_adapter(self):
        first, _, last = (load_file(each / "adapter/adapter_model.safetensors") for each in self.generations)
        trained = load_file(self.trained / "adapter_model.safetensors")
        assert last.keys() == trained.keys()
        assert all(last[key].to(each.dtype).equal(each) for key, each in trained.items())
        assert not all(first[key].equal(each) for key, each in last.items())

    def weights(self):
        return {key: tensor for sent in self.sent for key, tensor in sent.items()}


def kind_of(name):
    return "small_gpt_oss" if name == "mxfp4" else "biased"


@cases(
    "engine,mode,name",
    fast=[("zero3", "server", "mxfp4"), ("fsdp2", "colocate", "fp8")],
    among=[(*each, name) for each in [("zero3", "server"), ("fsdp2", "colocate")] for name in ("mxfp4", "fp8", "awq")],
)
def test_the_adapter_alone_goes_to_a_vllm_with_the_same_checkpoint(engine, mode, name):
    path = formats.published(name, kind_of(name))
    lora = ON_STACKS if name == "mxfp4" else {}
    run = Run(engine, path, mode, lora=lora, server={"lora": True}, vllm_enable_sleep_mode=mode == "colocate")
    run.assert_has_the_adapter()
    assert not run.weights()
    assert run.events.count("/reset_prefix_cache") == 3 and "reload_weights" not in run.events
    if mode == "colocate":
        assert run.events[0]["max_lora_rank"] == 8
        assert "sleep 1" in run.events and "sleep 2" not in run.events
    assert len(list((run.folder / "out").glob(".vllm-policy-*"))) <= 2  # At most the last one of each rank.


FORMATS = [(engine, name) for engine in ENGINES for name in ("awq", "gptq", "fp8", "mixed", "mxfp4", "nvfp4")]


@cases("engine,name", fast=[("fsdp2", "mxfp4"), ("zero3", "awq")], slow=[("zero3", "mixed")], among=FORMATS)
def test_a_server_without_lora_gets_the_changed_tensors_in_its_format(engine, name):
    path = formats.published(name, kind_of(name))
    run = Run(engine, path, lora=ON_STACKS if name == "mxfp4" else {}, server={"version": "quantshard-merged"})
    assert "without --enable-lora" in run.output
    assert run.events.count("reload_weights") == 1  # An earlier job had changed the server's weights.
    assert_is_the_merged_checkpoint(run, path)
    wanted = (*QKV, "experts") if name == "mxfp4" else QKV
    stored = load_file(f"{path}/model.safetensors")
    assert run.sent[-1].keys() == {key for key in stored if any(f".{each}." in key for each in wanted)}


def assert_is_the_merged_checkpoint(run, path):
    """`merge` has tests against each format's oracle."""
    merged = merging.merged(path, run.trained, "--format", "same")
    expected = {key: each for file in merged.glob("*.safetensors") for key, each in load_file(file).items()}
    stored = load_file(f"{path}/model.safetensors")
    held = stored | run.weights()
    assert {key: jobs.digest(each) for key, each in held.items()} == {
        key: jobs.digest(each) for key, each in expected.items()
    }
    assert any(jobs.digest(each) != jobs.digest(stored[key]) for key, each in held.items())


@cases(
    "mode,kind,lora,server,reason",
    fast=[("colocate", "biased", {"use_dora": True}, {}, "no DoRA")],
    slow=[
        ("server", "biased", {}, {"reads_files": False}, "No adapter found"),
        ("server", "biased", {"target_modules": ["v_proj", "embed_tokens"]}, {}, "outside the language model"),
        ("server", "small_mixtral", ON_STACKS, {}, "by another name"),
    ],
)
def test_an_adapter_that_vllm_would_refuse_or_ignore_is_merged(mode, kind, lora, server, reason):
    run = Run("zero3", path := formats.published("fp8", kind), mode, lora=lora, server={"lora": True, **server})
    assert reason in run.output
    assert not any((each / "adapter").exists() for each in run.generations)
    assert_is_the_merged_checkpoint(run, path)


def policy_error(run, path, trained_base):
    """How far the logits of vLLM's model are from the trained one's, beside those of the base without the adapter."""
    served = merging.load(path, dtype=torch.float32)
    served.load_state_dict(run.weights(), strict=False)
    assert run.weights().keys() == dict(served.named_parameters()).keys()
    if (adapter := run.generations[-1] / "adapter").exists():
        served = peft.PeftModel.from_pretrained(served, adapter, torch_device="cpu")
    ids = jobs.batch()["input_ids"].cpu()
    with torch.no_grad():
        untrained = trained_base.cpu()(ids).logits
        trained = peft.PeftModel.from_pretrained(trained_base, run.trained, torch_device="cpu")(ids).logits
        return ((served(ids).logits - trained).norm() / (untrained - trained).norm()).item()


@cases(
    "engine,mode,takes_adapter,lora",
    fast=[("fsdp2", "server", False, {}), ("zero3", "server", True, {})],
    slow=[
        ("zero3", "colocate", False, {"use_dora": True}),
        ("fsdp2", "colocate", False, {"modules_to_save": ["lm_head"], "target_modules": ["v_proj", "embed_tokens"]}),
    ],
)
def test_after_qlora_vllm_has_the_quantized_values_and_frozen_ones_travel_once(engine, mode, takes_adapter, lora):
    require("bitsandbytes")
    path = checkpoint("biased")
    run = Run(engine, path, mode, lora=lora, server={"lora": takes_adapter})
    base = merging.load(path, dtype=torch.float32)
    for layer in base.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = experts.through_nf4(layer.weight.data.bfloat16().to(jobs.DEVICE)).float().cpu()
    assert policy_error(run, path, base) < 0.03
    assert run.gathered == 0
    if takes_adapter:
        run.assert_has_the_adapter()
        assert not run.sent[1] and not run.sent[2]
    elif not lora:
        assert run.sent[-1].keys() == {key for key in run.sent[0] if key.split(".")[-2] in QKV}


@cases("engine,name", fast=[("zero3", "nf4")], slow=[("fsdp2", "nf4"), ("fsdp2", "fp8")])
def test_a_16_bit_server_gets_quantized_experts_with_their_adapter(engine, name):
    path = experts.source(name, "qwen3_moe")
    plain = path if name == "nf4" else f"{path}/twin"
    options = {"lora": {"target_modules": "all-linear"}, "server": {"model": plain}}
    run = Run(engine, path, patches=experts.patches_for(path), **options)
    assert policy_error(run, plain, experts.twin(path)) < 0.1


@cases("engine", fast=[], slow=["fsdp2"], rest=["zero3"])
def test_a_run_may_start_with_the_reference_policy(engine):
    path = formats.published("fp8", "biased")
    Run(engine, path, lora={"dtype": "float32"}, server={"lora": True}, beta=0.1).assert_has_the_adapter()


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ENGINES)
def test_each_way_of_sending_on_a_gpu(engine):
    test_a_server_without_lora_gets_the_changed_tensors_in_its_format(engine, "mxfp4")
    test_after_qlora_vllm_has_the_quantized_values_and_frozen_ones_travel_once(engine, "server", True, {})


@pytest.mark.slow
def test_an_update_below_half_a_step_of_bfloat16_arrives():
    require("bitsandbytes")
    run = Run("zero3", checkpoint(), lora={"lora_alpha": 0.002}, learning_rate=1e-9)
    adapter, key = load_file(run.trained / "adapter_model.safetensors"), "model.layers.0.self_attn.q_proj"
    down, up = (adapter[f"base_model.model.{key}.lora_{each}.weight"].float() for each in "AB")
    base = experts.through_nf4(
        load_file(f"{checkpoint()}/model.safetensors")[f"{key}.weight"].bfloat16().to(jobs.DEVICE)
    )
    update, base = 0.002 / 4 * up @ down, base.float().cpu()

    def kept(weight):
        return ((weight.float() - base) * update).sum() / update.square().sum()

    assert kept((base + update).bfloat16()) < 0.5
    assert 0.8 < kept(run.sent[-1][f"{key}.weight"]) < 1.2


@cases(
    "engine,kind,options,message",
    fast=[("zero3", "biased", {"server": "other"}, "must load the checkpoint that is trained")],
    slow=[
        ("fsdp1", "biased", {}, "cannot be sent to vLLM under FSDP1"),
        ("zero3", "biased", {"unfrozen": "model.norm.weight"}, "changes model.norm.weight"),
        ("zero3", "tied", {"lora": {"target_modules": ["embed_tokens"]}}, "tied to the head"),
    ],
)
def test_a_set_up_in_which_vllm_could_not_have_the_policy_is_refused_on_every_rank(engine, kind, options, message):
    require("trl>=1.20")
    path = formats.published("fp8", kind)
    copy = shutil.copytree(path, Path(scratch(), options.get("server", "fp8")))
    errors = ranks().errors(grpo, engine, path, scratch(), **options | {"server": {"model": str(copy)}})
    assert all(message in error for error in errors)


def choose_async_sync(path, lora_config):
    from trl.trainer.async_grpo_trainer import select_adapter_sync

    server = {"lora_config": lora_config, "parallel_config": {"data_parallel_size": 1}}
    trainers.arguments("fsdp2", scratch())
    return select_adapter_sync(server, jobs.add_lora(jobs.load(path)), SimpleNamespace(max_staleness=1))


@pytest.mark.slow
def test_the_asynchronous_trainer_may_only_send_the_adapter():
    require("trl>=1.20")
    path = formats.published("fp8")
    assert all(ranks().run(choose_async_sync, path, {"max_lora_rank": 8, "max_loras": 4}))
    assert all("only the adapter" in error for error in ranks().errors(choose_async_sync, path, None))


def start_old_grpo(path):
    import datasets
    import trl

    args = trainers.arguments("zero3", scratch(), trl.GRPOConfig, use_vllm=True, num_generations=2)
    rows, model = datasets.Dataset.from_list([{"prompt": "5"}]), jobs.add_lora(jobs.load(path))
    trl.GRPOTrainer(model, len, args, rows, processing_class=trainers.tokenizer())


def test_an_older_trl_is_refused():
    require("trl<1.20")
    assert all("Install trl>=1.20" in error for error in ranks().errors(start_old_grpo, formats.published("fp8")))


def test_layers_that_vllm_fuses_go_together():
    layers = ["self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa", "self_attn.o_proj", "mlp.experts.1.up_proj"]
    keys = [f"layers.{n}.{each}.{name}" for n in (0, 1) for each in layers for name in ("weight", "weight.absmax")]
    stacks = ["layers.0.moe.up_proj.weight", "layers.0.moe.down_proj.weight"]
    assert with_groups(stacks[:1], stacks) == stacks
    assert with_groups([keys[0]], keys) == keys[:4]
    assert with_groups([keys[4], "layers.1.mlp.experts.0.down_proj.weight"], keys) == [*keys[4:6], *keys[14:]]
