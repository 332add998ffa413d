"""What works under ZeRO-3 unpatched still works, with the numbers of an unsharded run."""

import copy
import os

import peft
import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized

from tests.support import formats, jobs, zero3
from tests.support.cases import cases
from tests.support.checkpoints import VOCABULARY, checkpoint, prequantized
from tests.support.checks import assert_trains_alike
from tests.support.ranks import (
    UNFUSED,
    ranks,
    require,
    require_8bit,
    require_modules_to_save,
    require_peft_to_dequantize,
    scratch,
)

pytest.importorskip("deepspeed")


def resized(model):
    torch.manual_seed(0)
    model.resize_token_embeddings(VOCABULARY + 6)
    weight = model.get_input_embeddings().weight
    weight.data[-6:] = weight.data[:-6].mean(dim=0)
    return model


def with_loftq(model):
    model = jobs.add_lora(model, "float32", init_lora_weights=True)
    peft.replace_lora_weights_loftq(model, f"{model.name_or_path}/model.safetensors")
    return model


def after_a_forward_pass(model):
    jobs.loss_of(model)
    return model


def edited(model):
    """What scripts do to a model that a stock load has left unsharded."""
    embeddings, head, layer = model.get_input_embeddings().weight, model.lm_head, model.model.layers[0]
    embeddings.data[5:50] = embeddings.data[50:].float().mean(dim=0)
    torch.nn.init.constant_(model.model.norm.weight, 2)
    head.weight = torch.nn.Parameter(head.weight.data)
    layer.input_layernorm.weight.data = torch.full((64,), 0.5, dtype=torch.bfloat16, device=jobs.DEVICE)
    layer.post_attention_layernorm.weight.data = model.model.layers[1].input_layernorm.weight.data
    return model


def resized_while_gathered(model):
    with jobs.gathered([model.get_input_embeddings().weight, model.get_output_embeddings().weight]):
        return resized(model)


def after_a_gathered_forward_pass(model):
    with jobs.gathered(model.get_input_embeddings().parameters()):  # As peft does to initialise a soft prompt.
        model.get_input_embeddings()(jobs.batch()["input_ids"])
    return model


def upcast_with_a_head_to_train(model):
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(modules_to_save=["lm_head"]))
    assert {parameter.dtype for parameter in model.get_output_embeddings().parameters()} == {torch.float32}
    return model.train()


BUILDS = {
    "edited": lambda model: jobs.add_lora(edited(model)),
    "copied": lambda model: jobs.add_lora(copy.deepcopy(model)),
    "resize_gathered": lambda model: jobs.add_lora(resized_while_gathered(model)),
    "gathered_forward_first": lambda model: jobs.add_lora(after_a_gathered_forward_pass(model)),
    "kbit_with_head": upcast_with_a_head_to_train,
    "plain": jobs.add_lora,
    "kbit": lambda model: jobs.add_lora(peft.prepare_model_for_kbit_training(model), "float32"),
    "resize": lambda model: jobs.add_lora(resized(model), modules_to_save=["embed_tokens", "lm_head"]),
    "modules_to_save": lambda model: jobs.add_lora(model, modules_to_save=["lm_head"]),
    "olora": lambda model: jobs.add_lora(model, init_lora_weights="olora"),
    "pissa": lambda model: jobs.add_lora(model, init_lora_weights="pissa", target_modules=["v_proj"]),
    "loftq": with_loftq,
    "ia3": lambda model: peft.get_peft_model(model, peft.IA3Config()).train(),
    "merged_first": lambda model: jobs.add_lora(jobs.add_lora(model).merge_and_unload()),
    "forward_first": lambda model: jobs.add_lora(after_a_forward_pass(model)),
}


def train(path, build="plain", zero=None, **settings):
    return zero3.train_both(lambda: BUILDS[build](jobs.load(path, **settings)), **(zero or {}))


@cases(
    "kind, build, settings",
    fast=[
        ("llama", "plain", {"storage": "uint8", "double": True}),
        ("llama", "plain", {"bits": 8}),
        ("llama", "plain", {"zero": {"offload_param": {"device": "cpu"}}}),
        ("tied", "plain", {}),
        ("llama", "kbit", {}),
        ("llama", "copied", {"double": True}),
        ("llama", "resize", {}),
        ("llama", "olora", {"double": True}),
    ],
    slow=[
        ("llama", "plain", {"zero": {"zero_hpz_partition_size": 2}}),
        ("llama", "plain", {"dtype": "float32"}),
        ("llama", "plain", {"storage": "float32", "patches": {"only": ["zero3_partition_on_load"]}}),
        ("llava", "plain", {"auto": "LlavaForConditionalGeneration"}),
        ("llama", "edited", {}),
        ("llama", "gathered_forward_first", {}),
        ("tied", "resize_gathered", {}),
        ("llama", "modules_to_save", {}),
        ("llama", "pissa", {"skip": ["lm_head", "v_proj"]}),
        ("llama", "loftq", {}),
        ("llama", "ia3", {"dtype": "float32", "zero": {"dtype": "float32"}}),
        ("llama", "merged_first", {}),
        ("llama", "forward_first", {}),
    ],
    rest=[
        ("llama", "plain", {"zero": {"stage3_prefetch_bucket_size": 10**4, "stage3_max_live_parameters": 10**5}}),
        ("llama", "plain", {"zero": {"stage3_param_persistence_threshold": 10**5}}),
        ("llama", "plain", {"bits": 8, "patches": {"only": ["zero3_partition_on_load"]}}),
        ("opt", "plain", {}),
        ("llama", "kbit_with_head", {}),
        ("llama", "copied", {"bits": 8}),
        ("tied", "resize", {}),
        ("llama", "forward_first", {"bits": 8}),
    ],
)
def test_training(kind, build, settings):
    require_8bit(settings.get("bits"))
    if build in ("olora", "merged_first"):
        require("peft>=0.13")
        require_peft_to_dequantize()
    if build == "loftq" and not torch.cuda.is_available():
        require("peft>=0.22")  # Older ones compute on CUDA.
    if build in ("resize", "modules_to_save", "kbit_with_head"):
        require_modules_to_save()
    if kind in ("llava", "opt"):
        require("transformers>=4.57")  # Before, Llava needs an image, and two steps do not lower OPT's loss.
    assert_trains_alike(ranks().run(train, checkpoint(kind), build, **settings))


@pytest.mark.slow
def test_a_mixture_of_experts_trains_as_it_does_unpatched():
    require("transformers>=5")  # Before, a step does not lower this loss, unpatched too.
    expected, unsharded = ranks("stock").run(train, checkpoint("mixtral"))[0]
    # Routing magnifies how a bf16 update is rounded, so only the first loss is comparable without an engine.
    assert expected[0] == unsharded[0] > expected[1]
    assert [losses for losses, _ in ranks().run(train, checkpoint("mixtral"), patches=UNFUSED)] == [expected] * 2


def test_training_from_a_prequantized_checkpoint():
    assert_trains_alike(ranks().run(train, prequantized(double=True), bits=None))


def generate(model):
    return model.generate(input_ids=jobs.batch()["input_ids"], max_new_tokens=4, do_sample=False).tolist()


def generate_both(path, engine, **settings):
    with zero3.configured() as config:
        model = jobs.add_lora(jobs.load(path, **settings)).eval()
        if engine:
            zero3.initialize(model, config)
        tokens = generate(model)
    whole = jobs.add_lora(jobs.load(path, **settings)).eval()
    return tokens == generate(zero3.cast_as_configured(whole) if engine else whole)


@parameterized.expand([(True, 4), (False, 4), (False, 8)])
def test_generate_with_and_without_the_engine(engine, bits):
    require_8bit(bits)
    assert ranks().run(generate_both, checkpoint(), engine, bits=bits) == [True] * 2


def test_generate_from_a_published_checkpoint():
    assert ranks().run(generate_both, formats.published("fp8", "plain"), True) == [True] * 2


def policy_and_reward_model(path):
    def reward(model):
        return model(jobs.batch(seed=dist.get_rank())["input_ids"]).logits.tolist()

    def load_reward_model():
        torch.manual_seed(0)
        return jobs.load(path, auto="AutoModelForSequenceClassification")

    expected = reward(load_reward_model())
    with zero3.configured() as config:
        policy, scorer = jobs.add_lora(jobs.load(path)), load_reward_model()
        engine = zero3.initialize(policy, config)
        losses = zero3.train(engine, 1)
        assert reward(scorer) == expected
        losses += zero3.train(engine, 1)
    return losses, jobs.train_plainly(zero3.cast_as_configured(jobs.add_lora(jobs.load(path))))


def test_two_models_in_one_process():
    assert_trains_alike(ranks().run(policy_and_reward_model, checkpoint()))


def on_one_rank(path, folder, action):
    os.environ["QUANTSHARD_WAIT_SECONDS"] = "1"
    with zero3.configured() as config:
        model = jobs.add_lora(jobs.load(path))
        if action == "save":
            zero3.initialize(model, config)
        with pytest.raises(RuntimeError, match=r"ranks \[1\].*disabled") if dist.get_rank() == 0 else torch.no_grad():
            jobs.on_rank0(lambda: model.save_pretrained(folder) if action == "save" else jobs.loss_of(model))
        assert not os.listdir(folder)
        dist.barrier()
        os.environ["QUANTSHARD_WAIT_SECONDS"] = "45"
        model.save_pretrained(folder) if action == "save" else jobs.loss_of(model)


@parameterized.expand(["save", "forward"])
def test_a_collective_call_fails_on_one_rank_alone_and_then_works_on_all(action):
    ranks().run(on_one_rank, checkpoint(), scratch(), action)


def size_after_growing_if_needed(path, tokens):
    with zero3.configured():
        model = jobs.load(path)
        if tokens > model.get_input_embeddings().weight.shape[0]:
            model.resize_token_embeddings(tokens)
        return tuple(model.get_input_embeddings().weight.ds_shape)


def test_embeddings_grow_only_for_a_larger_tokenizer():
    for tokens, rows in ((VOCABULARY - 6, VOCABULARY), (VOCABULARY + 6, VOCABULARY + 6)):
        assert ranks().run(size_after_growing_if_needed, checkpoint(), tokens) == [(rows, 64)] * 2


def merge_unmerge_and_step(path):
    with zero3.configured() as config:
        model = jobs.add_lora(jobs.load(path))
        engine = zero3.initialize(model, config)
        before = zero3.train(engine, 1)
        with jobs.gathered(model.parameters()):  # As TRL does to send weights to an inference server.
            model.merge_adapter()
            model.unmerge_adapter()
        return before + zero3.train(engine, 1)


def test_training_goes_on_after_a_merge():
    require_peft_to_dequantize()
    for before, after in ranks().run(merge_unmerge_and_step, checkpoint()):
        assert after < before


def step_after_removal(path, before_the_engine):
    import quantshard

    with zero3.configured() as config:
        model = jobs.add_lora(jobs.load(path, double=True))
        if before_the_engine:
            quantshard.remove_patches()
        engine = zero3.initialize(model, config)
        quantshard.remove_patches()
        losses = zero3.train(engine)
    return losses, jobs.train_plainly(zero3.cast_as_configured(jobs.add_lora(jobs.load(path, double=True))))


@parameterized.expand([(False,), (True,)])
def test_a_sharded_model_trains_after_the_patches_are_removed(before_the_engine):
    outcomes = ranks().run(step_after_removal, checkpoint(), before_the_engine)
    assert_trains_alike(outcomes, exact=not before_the_engine)  # Then no release casts the buffers.
