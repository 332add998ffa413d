"""What works under ZeRO-3 unpatched still works, with the numbers of an unsharded run."""

import copy
import os
from pathlib import Path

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
    """What scripts do to a model that a stock load has left whole."""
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


def test_a_mixture_of_experts_trains_as_it_does_unpatched():
    require("transformers>=5")  # Before, a step does not lower this loss, unpatched too.
    expected, unsharded = ranks("stock").run(train, checkpoint("mixtral"))[0]
    # Routing magnifies how a bf16 update is rounded, so only the first loss is comparable without an engine.
    assert expected[0] == unsharded[0] > expected[1]
    assert [losses for losses, _ in ranks().run(train, checkpoint("mixtral"))] == [expected] * 2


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
def test_a_call_that_takes_all_ranks_fails_on_one_and_then_works_on_all(action):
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


def save_with_none(path, folder):
    with zero3.configured():
        jobs.load(path).save_pretrained(folder, state_dict=None)


def test_none_as_every_ranks_state_dict_is_refused():
    first, second = ranks().attempt(save_with_none, checkpoint(), scratch(), seconds=30)
    assert "without that argument" in first.error
    assert second is None


def save_given(path, folder, adapter):
    with zero3.configured() as config:
        model = jobs.add_lora(jobs.load(path)) if adapter else jobs.load(path)
        zero3.initialize(model, config)
        model.save_pretrained(folder, state_dict=model.state_dict())


@parameterized.expand([(True,), (False,)])
def test_a_state_dict_of_empty_tensors_is_refused(adapter):
    folder = scratch()
    assert all("is empty" in error for error in ranks().errors(save_given, checkpoint(), folder, adapter))
    assert not os.listdir(folder)


def save_as_accelerate_documents(path, folder, adapter):
    def build():
        return jobs.add_lora(jobs.load(path)) if adapter else jobs.load(path)

    import deepspeed

    jobs.on_rank0(build().save_pretrained, f"{folder}/whole")
    with zero3.configured() as config:
        engine = deepspeed.initialize(model=build(), config=config)[0]
        state_dict = engine._zero3_consolidated_16bit_state_dict()  # What Accelerator.get_state_dict returns.
        engine.module.save_pretrained(f"{folder}/sharded", is_main_process=dist.get_rank() == 0, state_dict=state_dict)


@parameterized.expand([(True, "adapter_model.safetensors"), (False, "model.safetensors")])
def test_saving_with_a_state_dict_that_only_rank_0_has(adapter, name):
    folder = scratch()
    ranks().run(save_as_accelerate_documents, checkpoint(), folder, adapter, seconds=30)
    assert Path(folder, "sharded", name).read_bytes() == Path(folder, "whole", name).read_bytes()


def load_saved_adapter(path, folder, way):
    import deepspeed

    model = jobs.add_lora(jobs.load(path), modules_to_save=["lm_head"] if way == "peft" else None)
    with torch.no_grad():
        model.get_input_embeddings().weight.mul_(2)
    jobs.on_rank0(model.save_pretrained, folder, save_embedding_layers=True)

    def build():
        if way == "transformers":
            return jobs.load(folder)
        options = {"low_cpu_mem_usage": True} if way == "peft_by_assignment" else {}
        return peft.PeftModel.from_pretrained(jobs.load(path), folder, is_trainable=True, **options)

    with zero3.configured() as config:
        loaded = build()
        loss = jobs.loss_of(deepspeed.initialize(model=loaded, config=config)[0]).item()
    return loss, jobs.loss_of(zero3.cast_as_configured(build())).item(), jobs.loss_of(model).item()


@parameterized.expand(["peft", "peft_by_assignment", "transformers"])
def test_a_saved_adapter_loads_with_its_embeddings(way):
    require("peft>=0.13" if way == "peft_by_assignment" else "peft")
    if way == "peft":
        require_modules_to_save()
    for loss, unsharded, before_saving in ranks().run(load_saved_adapter, checkpoint(), scratch(), way):
        assert loss == unsharded
        assert loss == pytest.approx(before_saving, abs=0.01)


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


def train_and_save(path, folder):
    with zero3.configured() as config:
        model = jobs.add_lora(jobs.load(path), init_lora_weights=True)
        zero3.train(zero3.initialize(model, config), 1)
        model.save_pretrained(folder)


def merge_into_16_bits(path, folder):
    """The recipe in docs/saving.md."""
    model = peft.PeftModel.from_pretrained(jobs.load(path, bits=None, dtype="float32").to(jobs.DEVICE), folder)
    with model.disable_adapter():
        without = jobs.loss_of(model).item()
    return without, jobs.loss_of(model).item(), jobs.loss_of(model.merge_and_unload()).item()


def test_the_merge_recipe_keeps_a_small_adapter():
    folder = scratch()
    ranks().run(train_and_save, checkpoint(), folder)
    without, unmerged, merged = ranks("stock").run(merge_into_16_bits, checkpoint(), folder)[0]
    assert merged == pytest.approx(unmerged, abs=1e-4)
    assert merged < without - 0.01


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
def test_a_sharded_model_outlives_the_patches(before_the_engine):
    outcomes = ranks().run(step_after_removal, checkpoint(), before_the_engine)
    assert_trains_alike(outcomes, exact=not before_the_engine)  # Then no release casts the buffers.


def save_after_applying_the_rest(path, folder):
    import quantshard

    quantshard.apply_patches()
    jobs.on_rank0(jobs.load(path).save_pretrained, f"{folder}/whole")
    with zero3.configured() as config:
        model = jobs.load(path)
        zero3.initialize(torch.nn.ModuleList([model]), config)
        model.save_pretrained(f"{folder}/sharded")


def test_the_order_in_which_patches_went_in_does_not_matter():
    folder = Path(scratch())
    ranks().run(save_after_applying_the_rest, checkpoint(), folder, patches={"only": ["zero3_partition_on_load"]})
    assert (folder / "sharded/model.safetensors").read_bytes() == (folder / "whole/model.safetensors").read_bytes()
