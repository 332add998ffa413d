"""Loads of experts: many tensors, transposed ones, sizes past 2^31, and what is refused."""

import json
import os
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.support import experts, formats, fsdp, jobs, memory, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.experts import OPT_IN, patches_for, source, through_nf4
from tests.support.ranks import ranks, require, require_engine, scratch

EXPERT = "model.layers.1.mlp.experts.5"


@pytest.fixture(autouse=True)
def zero3_is_installed():
    require("transformers>=5", "deepspeed")


def load(path, **options):
    with zero3.configured():
        model = experts.load(path, "bfloat16", **options)
    assert all("<share" in repr(parameter) for parameter in model.parameters())
    return model


def opened_and_matched(path):
    """The files that Python opens or that get mapped, and how many keys transformers' loader handles."""
    from transformers import core_model_loading

    from quantshard.patching import patcher

    opened, keys, maps, done = [], [], [], []
    sys.addaudithook(lambda event, args: opened.append(str(args[0])) if event == "open" and not done else None)
    with (
        patcher.wrapping(core_model_loading, "dot_natural_key", lambda own, key: keys.append(key) or own(key)),
        torch.nn.modules.module.register_module_parameter_registration_hook(
            lambda module, name, value: (
                maps.append(path in Path("/proc/self/maps").read_text()) if value is not None else None
            )
        ),
    ):
        load(path)
    done.append(True)  # An audit hook cannot be removed.
    still_open = [each for each in Path("/proc/self/fd").iterdir() if path in os.path.realpath(each)]
    return (
        sorted(Path(each).name for each in opened if each.endswith(".safetensors")),
        len(keys),
        any(maps),
        still_open,
    )


@pytest.mark.parametrize("name", ["nf4", "fp8"])
def test_each_file_is_opened_once_and_transformers_sees_no_single_expert(name):
    path = formats.in_files(source(name, "qwen3_moe"), "sharded")
    for opened, keys, is_mapped, still_open in ranks().run(opened_and_matched, path, patches=OPT_IN):
        assert (opened, is_mapped, still_open) == ([f"model-{index}.safetensors" for index in range(3)], False, [])
        assert keys < 2 * 3 * 8


def load_and_save(path, folder):
    load(path).save_pretrained(folder)


def test_experts_in_16_bits_are_saved_apart_as_they_came():
    path = checkpoint("small_mixtral")
    ranks().run(load_and_save, path, folder := scratch())
    theirs = {key: bits for key, bits in formats.bits_in(path).items() if ".experts." in key}
    assert len(theirs) == 48 and theirs.items() < formats.bits_in(folder).items()


@pytest.mark.parametrize(("name", "kind", "layout"), [("gptq", "mixtral", "bin"), ("mxfp4", "gpt_oss", "sharded")])
def test_other_files(name, kind, layout):
    ranks().run(load_and_save, formats.in_files(source(name, kind), layout), folder := scratch())
    assert formats.bits_in(folder) == formats.stored_bits(source(name, kind))


def qwen3_vl(folder, is_fp8):
    """Its checkpoints have each stack transposed."""
    text = {"vocab_size": 101, "hidden_size": 64, "moe_intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 64, "num_experts_per_tok": 2}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    vision |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
    model = tf.Qwen3VLMoeForConditionalGeneration(tf.Qwen3VLMoeConfig(text_config=text, vision_config=vision))
    model.bfloat16().config.save_pretrained(folder)
    tensors, expected = model.state_dict(), {}
    for key in [key for key in tensors if ".experts." in key]:
        parts, decoded = formats.pack_stack("fp8", key, tensors[key].mT, False, False)
        tensors |= parts if is_fp8 else {key: tensors[key].mT}
        expected[key] = decoded.mT.bfloat16() if is_fp8 else tensors[key].mT
    save_file(
        {key: each.contiguous() for key, each in tensors.items()}, f"{folder}/model.safetensors", {"format": "pt"}
    )
    if is_fp8:
        formats.configure(Path(folder), formats.packers.VARIANTS["fp8"][0])
    return expected


def decoded_and_read(path, bits):
    from quantshard.distributed.parameter import materialize
    from quantshard.engines.sharding import with_scales
    from quantshard.nn.moe.batches import dequantize_all
    from quantshard.nn.weights import quantized_weights

    load(path, bits=bits, auto="AutoModelForImageTextToText")  # Its imports read files too.
    with memory.bytes_read(path) as read:
        model = load(path, bits=bits, auto="AutoModelForImageTextToText")
    materialize(with_scales(model.parameters()), "test")
    stacks = sorted((each for each in quantized_weights(model) if each.is_stack), key=lambda stack: stack.name)
    return [dequantize_all(stack, torch.bfloat16).float().cpu().numpy() for stack in stacks], read.total


@cases("bits", fast=[None], slow=[4])
def test_each_rank_reads_only_its_shard_of_a_transposed_stack(bits):
    pytest.importorskip("bitsandbytes")
    by_key = qwen3_vl(path := scratch(), is_fp8=not bits)
    expected = [by_key[key] for key in sorted(by_key, key=lambda key: "gate" in key)]
    if bits:
        expected = [through_nf4(each.to(jobs.DEVICE)).cpu() for each in expected]
    for decoded, read in ranks(world=3).run(decoded_and_read, path, bits, patches=OPT_IN):
        torch.testing.assert_close(decoded, [each.float().numpy() for each in expected], atol=0, rtol=0)
        assert read < 0.4 * Path(path, "model.safetensors").stat().st_size


def step_past_2_to_the_31(path, engine):
    """Only the last expert has values, and every token goes to it."""
    import bitsandbytes.functional as F

    accelerator = fsdp.accelerator(2) if engine == "fsdp2" else None
    with zero3.configured() if engine == "zero3" else torch.enable_grad() as config:
        model = jobs.add_lora(
            experts.load(path, "bfloat16", double=False), target_modules="all-linear", init_lora_weights=True
        )
    module, seen = model.base_model.model.model.layers[0].mlp.experts.get_base_layer(), []
    hidden = torch.randn(
        16, 4096, device="cuda", dtype=torch.bfloat16, generator=torch.Generator("cuda").manual_seed(0)
    )
    module.register_forward_pre_hook(lambda _, args: (hidden, args[1].new_full((16, 1), 135), args[2].new_ones(16, 1)))
    module.register_forward_hook(lambda module, args, output: seen.append(output.detach()))
    model = fsdp.prepare(accelerator, model)[0] if accelerator else zero3.initialize(model, config)
    torch.cuda.reset_peak_memory_stats()
    (accelerator or model).backward(jobs.loss_of(model))
    peak = torch.cuda.max_memory_allocated()
    last = load_file(f"{path}/last.safetensors", "cuda")
    gate, up, down = (
        F.dequantize_4bit(
            *F.quantize_4bit(last[f"model.layers.0.mlp.experts.135.{name}_proj.weight"], quant_type="nf4")
        )
        for name in ("gate", "up", "down")
    )
    expected = (torch.nn.functional.silu(hidden @ gate.T) * (hidden @ up.T)) @ down.T
    return ((seen[0] - expected).norm() / expected.norm()).item(), peak


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_two_ranks_quantize_and_train_a_stack_of_more_than_2_to_the_31_values(engine):
    from benchmarks.checkpoints import write_sparse

    sizes = {"hidden_size": 4096, "moe_intermediate_size": 2048, "num_experts": 136, "num_hidden_layers": 1}
    config = tf.Qwen3MoeConfig(vocab_size=101, num_attention_heads=2, num_key_value_heads=2, head_dim=64, **sizes)
    config.save_pretrained(folder := Path(scratch()))
    with torch.device("meta"):
        full = tf.Qwen3MoeForCausalLM(config).bfloat16().state_dict()
    shapes = {"gate": (2048, 4096), "up": (2048, 4096), "down": (4096, 2048)}
    keys = [
        {f"model.layers.0.mlp.experts.{e}.{name}_proj.weight": each for name, each in shapes.items()}
        for e in range(136)
    ]
    rest = {key: tensor for key, tensor in full.items() if tensor.ndim < 3}
    rest |= {key: torch.empty(shape, device="meta").bfloat16() for each in keys[:-1] for key, shape in each.items()}
    files = dict.fromkeys(write_sparse(folder / "rest.safetensors", rest), "rest.safetensors")
    save_file(
        {key: 0.02 * torch.randn(shape).bfloat16() for key, shape in keys[-1].items()}, folder / "last.safetensors"
    )
    index = {"metadata": {}, "weight_map": files | dict.fromkeys(keys[-1], "last.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for error, peak in ranks().run(step_past_2_to_the_31, str(folder), engine, patches=OPT_IN):
        assert error < 0.01
        assert peak < 136 * 3 * 2048 * 4096 * 2  # The layer's experts in 16 bits.


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(f"{EXPERT}.up_proj.weight_scale_inv"), f"{EXPERT}.up_proj.weight_scale_inv is missing"),
        (lambda t: [t.pop(key) for key in [*t] if f"{EXPERT}.down" in key], f"{EXPERT}.down_proj is missing"),
        (lambda t: [t.pop(key) for key in [*t] if ".1.mlp.experts" in key and ".up_" in key], "has only gate_proj"),
        (lambda t: [t.pop(key) for key in [*t] if ".1.mlp.experts" in key], "would be left at random values"),
        (lambda t: t.update({f"{EXPERT}.up_proj.bias": torch.ones(128)}), f"{EXPERT}.up_proj.bias is not zero"),
        (
            lambda t: t.update({f"{EXPERT}.up_proj.weight": t[f"{EXPERT}.up_proj.weight"].T}),
            f"{EXPERT}.up_proj.weight has shape (64, 128)",
        ),
    ],
)
def test_experts_that_contradict_the_config_are_named(edit, message):
    for error in ranks().errors(load, formats.edited(source("fp8", "qwen3_moe"), edit)):
        assert message in error


def misuse(path, how):
    if how == "fsdp1":
        accelerator = fsdp.accelerator(1)
        return jobs.loss_of(fsdp.prepare(accelerator, experts.adapted(experts.load(path)))[0])
    model = load(path)
    if how == "save":
        return model.save_pretrained(scratch())
    if how == "pickle":
        return torch.save(model, os.devnull)
    options = {"init_lora_weights": "pissa"} if how == "pissa" else {}
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=[], target_parameters=experts.STACKS, **options))
    dist.barrier()
    return model.merge_and_unload()


@pytest.mark.parametrize(
    ("name", "how", "message"),
    [
        ("nf4", "merge", "cannot be merged into quantized experts"),
        ("mxfp4", "merge", "cannot be merged into MXFP4 weights"),
        ("nf4", "pissa", "init_lora_weights='pissa' reads or rewrites the experts"),
        ("eetq", "save", "Save the adapter"),
        ("mxfp4", "pickle", "would not open without quantshard"),
        ("mxfp4", "fsdp1", "FSDP1 has made units of the adapters on experts"),
    ],
)
def test_what_is_refused(name, how, message):
    require_engine("zero3")
    path = source(name, "gpt_oss")
    for error in ranks().errors(misuse, path, how, patches=patches_for(path)):
        assert error.startswith("UnsupportedSetupError") and message in error


def stacks_in(path, **options):
    return [parameter.dtype for name, parameter in load(path, **options).named_parameters() if "experts.d" in name]


def test_eetq_leaves_experts_in_16_bits_unless_asked():
    path, named = source("eetq", "mixtral"), tf.EetqConfig(modules_to_not_convert=["lm_head", "layers.0.mlp.experts"])
    assert ranks().run(stacks_in, path)[0] == [torch.bfloat16] * 2
    assert ranks().run(stacks_in, path, patches=OPT_IN, quantization_config=named)[0] == [torch.bfloat16, torch.uint8]


def loss_as_deepseek(path, **options):
    return jobs.loss_of(load(path, auto="DeepseekV3ForCausalLM", **options)).item()


@pytest.mark.parametrize("name", ["nf4", "int4"])
def test_experts_are_found_under_a_model_type_that_transformers_lacks(name):
    path = source(name, "deepseek_v3")
    config = Path(kimi := formats.edited(path), "config.json")
    config.write_text(json.dumps({**json.loads(config.read_text()), "model_type": "kimi_k2"}))
    losses = [ranks().run(loss_as_deepseek, each, patches=OPT_IN) for each in (path, kimi)]
    assert losses[0] == losses[1]
