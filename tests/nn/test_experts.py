"""Each rank reads and holds 1/N of the quantized experts, and adapters on them train as on the model's twin.

A twin is the unquantized model whose weights are the decoded values.
"""

import itertools
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist

from tests.support import experts, formats, fsdp, jobs, memory, zero3
from tests.support.cases import cases
from tests.support.checks import our_warnings
from tests.support.engines import under
from tests.support.experts import KINDS, patches_for, source
from tests.support.ranks import ranks, require_engine, scratch
from tests.support.traffic import Collectives

ENGINES = ["zero3", "fsdp2"]
# A checkpoint is (format, architecture, layout of the experts). None is the architecture's usual layout.
AWQ = "awq", "mixtral", None
GPTQ = "gptq", "qwen3_moe", None
FP8 = "fp8", "deepseek_v3", None
MXFP4 = "mxfp4", "gpt_oss", None
LISTED = "float8", "llama4_text", "apart"
AS_PUBLISHED = [AWQ, GPTQ, FP8, MXFP4, LISTED]
FUSED = "fp8", "qwen3_moe", "fused"
FUSED_TRANSPOSED = "fp8", "llama4_text", "fused"
MIXED = "mixed", "qwen3_moe", None
NF4 = {kind: ("nf4", kind, None) for kind in KINDS}


def run(function, case, *args, world=2, skip=(), **kwargs):
    path = source(*case)
    return ranks(world=world).run(function, path, *args, patches={**patches_for(path), "skip": skip}, **kwargs)


def full_gradient(parameter):
    if hasattr(parameter, "ds_id"):
        from deepspeed.utils import safe_get_full_grad

        return safe_get_full_grad(parameter)
    return parameter.grad.full_tensor()


def trained(model):
    return {name.removeprefix("module."): each for name, each in model.named_parameters() if each.requires_grad}


def few_tokens(model, rank):
    """So few that each rank leaves some experts without any."""
    return model(**jobs.batch(rank, length=5), use_cache=False)


def step_like_the_twin(path, engine, checkpointing=None, dtype="float32", lora=None, loading=None, **settings):
    """The twin is in one process, with stock peft's `W + BA`, and takes every rank's tokens."""
    twin = experts.adapted(experts.twin(path, dtype, **loading or {}), dtype, **lora or {})
    losses = [few_tokens(twin, rank).loss for rank in range(dist.get_world_size())]
    torch.stack(losses).mean().backward()
    with our_warnings() as warnings, under(engine, dtype, **settings) as take:
        model = experts.load(path, dtype, **loading or {})
        jobs.enable_checkpointing(model, checkpointing)
        model = experts.adapted(model, dtype, **lora or {})
        for name, parameter in trained(twin).items():
            trained(model)[name].data.copy_(parameter)
        model, backward = take(model)
        backward(loss := few_tokens(model, dist.get_rank()).loss)
    gradients = {name: full_gradient(parameter) for name, parameter in trained(model).items()}
    assert not warnings, warnings
    tolerance = 1e-4 if dtype == "float32" else 0.1
    assert loss.item() == pytest.approx(losses[dist.get_rank()].item(), rel=tolerance / 10)
    assert gradients.keys() == trained(twin).keys()
    for name, expected in trained(twin).items():
        assert (gradients[name] - expected.grad).norm() <= tolerance * expected.grad.norm(), name
    return sum(".experts." in name and bool(each.grad.any()) for name, each in trained(twin).items())


@cases(
    "case, engine",
    fast=[
        (AWQ, "zero3"),
        (GPTQ, "fsdp2"),
        (FP8, "fsdp2"),
        (MXFP4, "zero3"),
        (LISTED, "fsdp2"),
        (NF4["qwen3_moe"], "zero3"),
    ],
    slow=[(NF4["llama4_text"], "zero3"), (NF4["gpt_oss"], "fsdp2")],
    among=itertools.product([*AS_PUBLISHED, *NF4.values()], ENGINES),
)
def test_loss_and_gradients_match_the_twins(case, engine):
    require_engine(engine)
    assert run(step_like_the_twin, case, engine) == [8, 8]


@cases(
    "case, engine",
    fast=[(("int4-zeros", "llama4_text", "fused"), "zero3")],
    slow=[
        (("int4", "deepseek_v3", None), "zero3"),
        (MIXED, "fsdp2"),
        (("eetq", "gpt_oss", None), "fsdp2"),
        (("eetq-saved", "qwen3_moe", None), "zero3"),
        (FUSED, "fsdp2"),
        (("nvfp4", "gpt_oss", "fused"), "fsdp2"),
        (("gptq", "mixtral", "fused"), "fsdp2"),
    ],
    rest=[
        (("eetq", "mixtral", None), "zero3"),
        (FUSED_TRANSPOSED, "zero3"),
        (("gptq-128", "mixtral", None), "zero3"),
        (("awq", "llama4_text", "apart"), "fsdp2"),
    ],
)
def test_other_formats_and_layouts_on_three_ranks(case, engine):
    require_engine(engine)
    assert run(step_like_the_twin, case, engine, "plain", world=3) == [8] * 3


WHOLE_LAYERS = {"stage3_max_live_parameters": 10**9, "stage3_prefetch_bucket_size": 10**4}


@cases(
    "case, engine, options",
    fast=[
        (MXFP4, "fsdp2", {"checkpointing": "reentrant", "loading": {"experts_implementation": "eager"}}),
        (NF4["mixtral"], "zero3", {"lora": {"target_modules": ["w1", "w2", "w3"]}}),
    ],
    slow=[
        (FP8, "zero3", {"stage3_max_live_parameters": 1000, "checkpointing": "reentrant"}),
        (NF4["qwen3_moe"], "zero3", {"skip": ["zero3_gather_by_layer"]}),
        (NF4["mixtral"], "fsdp2", {"loading": {"experts_implementation": "batched_mm"}}),
        (MXFP4, "zero3", {"lora": {"target_modules": [], "target_parameters": experts.STACKS}}),
        (FP8, "fsdp2", {"skip": ["read_own_share"]}),
        (AWQ, "fsdp2", {"dtype": "bfloat16"}),
    ],
    rest=[
        (MXFP4, "zero3", {"skip": ["zero3_gather_by_layer"], "checkpointing": "reentrant"}),
        (LISTED, "zero3", {"stage3_max_live_parameters": 1000}),
        (FP8, "zero3", {"skip": ["zero3_gather_by_layer"]}),
        (NF4["mixtral"], "zero3", {"checkpointing": "reentrant", **WHOLE_LAYERS}),
        (MXFP4, "zero3", {"loading": {"experts_implementation": "batched_mm"}}),
        (FP8, "zero3", {"loading": {"experts_implementation": "eager"}}),
        (NF4["mixtral"], "zero3", {"loading": {"experts_implementation": "eager"}, "checkpointing": "plain"}),
        (FP8, "fsdp2", {"lora": {"target_modules": ["gate_proj", "up_proj", "down_proj"], "use_rslora": True}}),
        (NF4["gpt_oss"], "zero3", {"skip": ["read_own_share"]}),
        (("eetq", "mixtral", None), "zero3", {"skip": ["read_own_share"]}),
        (MXFP4, "zero3", {"dtype": "bfloat16", "offload_param": {"device": "cpu"}}),
        (NF4["qwen3_moe"], "zero3", {"dtype": "bfloat16"}),
    ],
)
def test_other_settings(case, engine, options):
    require_engine(engine)
    assert run(step_like_the_twin, case, engine, **options) == [8, 8]


def bytes_gathered(path, limit):
    with under("zero3", stage3_max_live_parameters=limit) as take:
        model = experts.load(path)
        jobs.enable_checkpointing(model, "plain")
        model, backward = take(experts.adapted(model, r=1, target_modules="all-linear"))
    with Collectives() as collectives:
        backward(few_tokens(model, 0).loss)
    return sum(collectives.gathers)


def test_a_layer_whose_stacks_pass_zero3s_limit_is_still_gathered_only_twice():
    require_engine("zero3")
    size = formats.stored_bytes(source(*FP8))
    for gathered in run(bytes_gathered, FP8, 10**5, skip=["expert_parallel"]):
        assert 2 * size < gathered < 2.6 * size


def train_attention(path, engine, **settings):
    expected = jobs.train_plainly(jobs.add_lora(experts.twin(path), "float32", target_modules=["o_proj"]))
    accelerator = fsdp.accelerator(int(engine[-1]), **settings)
    model = jobs.add_lora(experts.load(path), "float32", target_modules=["o_proj"])
    model, optimizer = fsdp.prepare(accelerator, model)
    return jobs.train_plainly(model, 2, optimizer, accelerator.backward), expected


@cases(
    "case, engine, settings",
    fast=[(MXFP4, "fsdp1", {}), (NF4["qwen3_moe"], "fsdp2", {"mixed_precision": "bf16"})],
    slow=[(NF4["mixtral"], "fsdp1", {"use_orig_params": True})],
    rest=[(AWQ, "fsdp1", {"mixed_precision": "bf16"}), (MXFP4, "fsdp2", {"mixed_precision": "bf16"})],
)
def test_frozen_experts_under_fsdp(case, engine, settings):
    require_engine(engine)
    for losses, expected in run(train_attention, case, engine, **settings):
        assert losses == pytest.approx(expected, rel=0.02 if "mixed_precision" in settings else 1e-5)


def held_and_read(path, engine):
    before = memory.live_bytes()
    with under(engine, "bfloat16"):
        experts.load(path, "bfloat16")  # Its imports read files too.
        with memory.bytes_read(path) as read:
            model = experts.load(path, "bfloat16")
        full = sum(tensor.nbytes for tensor in model.state_dict().values())
        return read.total, (memory.live_bytes() - before) / full, full


@cases(
    "name, kind, layout, engine",
    fast=[("mxfp4", "wide_gpt_oss", None, "fsdp2")],
    slow=[
        ("fp8-128", "mixtral", None, "zero3"),
        ("awq", "mixtral", "fused", "zero3"),
        ("eetq", "wide_gpt_oss", None, "zero3"),
    ],
    rest=[("int4", "mixtral", None, "fsdp2"), ("eetq", "mixtral", None, "fsdp2")],
)
def test_each_rank_reads_and_holds_a_quarter(name, kind, layout, engine):
    require_engine(engine)
    path = formats.published(name, kind, layout)
    file = Path(path, "model.safetensors")
    header = int.from_bytes(file.read_bytes()[:8], "little")
    sample = 2 * 128 * 4 * len(formats.stored_bits(path))
    for read, held, full in ranks(world=4).run(held_and_read, path, engine, patches=patches_for(path)):
        assert full == pytest.approx(formats.stored_bytes(path), rel=0.01)
        # A tensor that must be transposed is read in whole experts.
        most = 1 / 4 + (0.07 if (name, kind) == ("eetq", "wide_gpt_oss") else 0.02)
        assert 0.2 < read / file.stat().st_size < most + (header + sample) / file.stat().st_size
        assert held == pytest.approx(1 / 4, abs=0.01)


def train_and_save(path, engine, folder):
    with under(engine) as take:
        model = experts.adapted(experts.load(path))
        taken, backward = take(model)
        backward(few_tokens(taken, dist.get_rank()).loss)
        taken.step() if engine == "zero3" else torch.optim.SGD(jobs.trainable(model), lr=0.05).step()
        with torch.no_grad():
            logits = few_tokens(taken, 9).logits
            with model.disable_adapter():
                base = few_tokens(taken, 9).logits
        model.save_pretrained(folder) if engine == "zero3" else model.save_pretrained(
            folder, state_dict=model.state_dict()
        )
    return logits.cpu().numpy(), base.cpu().numpy()


def logits_in_stock(path, folder):
    with torch.no_grad():
        base = few_tokens(twin := experts.twin(path), 9).logits
        return few_tokens(peft.PeftModel.from_pretrained(twin, folder), 9).logits.cpu().numpy(), base.cpu().numpy()


def logits_of_reloaded(path, folder):
    with under("zero3") as take, torch.no_grad():
        model, _ = take(peft.PeftModel.from_pretrained(experts.load(path), folder, is_trainable=True))
        return few_tokens(model, 9).logits.cpu().numpy()


@cases(
    "case, engine",
    fast=[(AWQ, "zero3")],
    slow=[(MXFP4, "fsdp2"), (LISTED, "zero3"), (NF4["qwen3_moe"], "fsdp2")],
    among=itertools.product([*AS_PUBLISHED, NF4["qwen3_moe"], NF4["llama4_text"]], ENGINES),
)
def test_stock_peft_loads_the_adapter_on_the_twin(case, engine):
    require_engine(engine)
    ours = run(train_and_save, case, engine, folder := scratch())[0]
    theirs = ranks("stock").run(logits_in_stock, source(*case), folder)[0]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert abs(ours[0] - ours[1]).max() > 0.01
    if engine == "zero3":
        torch.testing.assert_close(run(logits_of_reloaded, case, folder)[0], ours[0], atol=1e-5, rtol=0)


def save_base(path, engine, folder):
    if engine == "none":
        with zero3.configured():
            return experts.load(path, "bfloat16").save_pretrained(folder)
    if engine == "zero3":
        import deepspeed

        with zero3.configured() as config:
            model = experts.load(path, "bfloat16")
            deepspeed.initialize(model=model, config=config)
            return model.save_pretrained(folder)
    accelerator = fsdp.accelerator(int(engine[-1]), state_dict_type="FULL_STATE_DICT")
    model = experts.load(path, "bfloat16").requires_grad_(False)
    model.lm_head.requires_grad_(True)
    if engine == "fsdp1":
        accelerator.state.fsdp_plugin.use_orig_params = True
    taken, _ = fsdp.prepare(accelerator, model)
    return model.save_pretrained(folder, state_dict=accelerator.get_state_dict(taken))


@cases(
    "case, engine",
    fast=[(AWQ, "none"), (MXFP4, "zero3"), (FUSED, "fsdp2"), (FUSED_TRANSPOSED, "fsdp1"), (MIXED, "zero3")],
    among=itertools.product([AWQ, MXFP4, FUSED, FUSED_TRANSPOSED, MIXED], ["none", *ENGINES, "fsdp1"]),
)
def test_the_base_is_written_back_as_it_was(case, engine):
    require_engine("zero3" if engine == "none" else engine)
    run(save_base, case, engine, folder := scratch())
    assert formats.bits_in(folder) == formats.stored_bits(source(*case))
