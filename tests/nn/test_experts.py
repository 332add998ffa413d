"""Quantized experts are read and held at 1/N, and train with their adapters as their 16-bit twins do."""

import itertools
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist

from tests.support import experts, formats, fsdp, jobs, memory, zero3
from tests.support.checks import our_warnings
from tests.support.engines import under
from tests.support.experts import KINDS, patches_for, source
from tests.support.ranks import ranks, require_engine, scratch
from tests.support.traffic import Collectives

ENGINES = ["zero3", "fsdp2"]
AS_PUBLISHED = [
    ("awq", "mixtral", None),
    ("gptq", "qwen3_moe", None),
    ("fp8", "deepseek_v3", None),
    ("mxfp4", "gpt_oss", None),
    ("float8", "llama4_text", "apart"),
]
OTHER_LAYOUTS = [
    ("int4", "deepseek_v3", None),
    ("mixed", "qwen3_moe", None),
    ("eetq", "mixtral", None),
    ("eetq", "gpt_oss", None),
    ("eetq-saved", "qwen3_moe", None),
    ("fp8", "qwen3_moe", "fused"),
    ("fp8", "llama4_text", "fused"),
    ("nvfp4", "gpt_oss", "fused"),
    ("int4-zeros", "llama4_text", "fused"),
    ("gptq", "mixtral", "fused"),
    ("gptq-128", "mixtral", None),
    ("awq", "llama4_text", "apart"),
]
NF4 = [("nf4", kind, None) for kind in KINDS]


def each(cases, *others):
    return [
        pytest.param(case, *rest, id="-".join(map(str, (*case, *rest))))
        for case in cases
        for rest in itertools.product(*others)
    ]


def run(function, case, *args, world=2, skip=(), **kwargs):
    path = source(*case)
    return ranks(world=world).run(function, path, *args, patches={**patches_for(path), "skip": skip}, **kwargs)


def whole_gradient(parameter):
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
    gradients = {name: whole_gradient(parameter) for name, parameter in trained(model).items()}
    assert not warnings, warnings
    tolerance = 1e-4 if dtype == "float32" else 0.1
    assert loss.item() == pytest.approx(losses[dist.get_rank()].item(), rel=tolerance / 10)
    assert gradients.keys() == trained(twin).keys()
    for name, expected in trained(twin).items():
        assert (gradients[name] - expected.grad).norm() <= tolerance * expected.grad.norm(), name
    return sum(".experts." in name and bool(each.grad.any()) for name, each in trained(twin).items())


@pytest.mark.parametrize(("case", "engine"), each([*AS_PUBLISHED, *NF4], ENGINES))
@pytest.mark.thinned(3)
def test_loss_and_gradients_match_the_twins(case, engine):
    require_engine(engine)
    assert run(step_like_the_twin, case, engine) == [8, 8]


@pytest.mark.parametrize(("case", "engine"), [(case, ENGINES[i % 2]) for i, case in enumerate(OTHER_LAYOUTS)], ids=str)
@pytest.mark.thinned(4)
def test_other_formats_and_layouts_on_three_ranks(case, engine):
    require_engine(engine)
    assert run(step_like_the_twin, case, engine, "plain", world=3) == [8] * 3


FP8, MXFP4, LISTED = AS_PUBLISHED[2:]
WHOLE_LAYERS = {"stage3_max_live_parameters": 10**9, "stage3_prefetch_bucket_size": 10**4}


@pytest.mark.parametrize(
    ("case", "engine", "options"),
    [
        (FP8, "zero3", {"stage3_max_live_parameters": 1000, "checkpointing": "reentrant"}),
        (NF4[1], "zero3", {"skip": ["zero3_gather_by_layer"]}),
        (MXFP4, "zero3", {"skip": ["zero3_gather_by_layer"], "checkpointing": "reentrant"}),
        (LISTED, "zero3", {"stage3_max_live_parameters": 1000}),
        (FP8, "zero3", {"skip": ["zero3_gather_by_layer"]}),
        (NF4[0], "zero3", {"checkpointing": "reentrant", **WHOLE_LAYERS}),
        (MXFP4, "fsdp2", {"checkpointing": "reentrant", "loading": {"experts_implementation": "eager"}}),
        (NF4[0], "fsdp2", {"loading": {"experts_implementation": "batched_mm"}}),
        (MXFP4, "zero3", {"loading": {"experts_implementation": "batched_mm"}}),
        (FP8, "zero3", {"loading": {"experts_implementation": "eager"}}),
        (NF4[0], "zero3", {"loading": {"experts_implementation": "eager"}, "checkpointing": "plain"}),
        (FP8, "fsdp2", {"lora": {"target_modules": ["gate_proj", "up_proj", "down_proj"], "use_rslora": True}}),
        (NF4[0], "zero3", {"lora": {"target_modules": ["w1", "w2", "w3"]}}),
        (MXFP4, "zero3", {"lora": {"target_modules": [], "target_parameters": experts.STACKS}}),
        (NF4[3], "zero3", {"skip": ["read_own_share"]}),
        (OTHER_LAYOUTS[2], "zero3", {"skip": ["read_own_share"]}),
        (FP8, "fsdp2", {"skip": ["read_own_share"]}),
        (MXFP4, "zero3", {"dtype": "bfloat16", "offload_param": {"device": "cpu"}}),
        (AS_PUBLISHED[0], "fsdp2", {"dtype": "bfloat16"}),
        (NF4[1], "zero3", {"dtype": "bfloat16"}),
    ],
    ids=str,
)
@pytest.mark.thinned(6)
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
    for gathered in run(bytes_gathered, FP8, 10**5):
        assert 2 * size < gathered < 2.6 * size


def train_attention(path, engine, **settings):
    expected = jobs.train_plainly(jobs.add_lora(experts.twin(path), "float32", target_modules=["o_proj"]))
    accelerator = fsdp.accelerator(int(engine[-1]), **settings)
    model = jobs.add_lora(experts.load(path), "float32", target_modules=["o_proj"])
    model, optimizer = fsdp.prepare(accelerator, model)
    return jobs.train_plainly(model, 2, optimizer, accelerator.backward), expected


@pytest.mark.parametrize(
    ("case", "engine", "settings"),
    [
        (MXFP4, "fsdp1", {}),
        (NF4[0], "fsdp1", {"use_orig_params": True}),
        (AS_PUBLISHED[0], "fsdp1", {"mixed_precision": "bf16"}),
        (MXFP4, "fsdp2", {"mixed_precision": "bf16"}),
        (NF4[1], "fsdp2", {"mixed_precision": "bf16"}),
    ],
    ids=str,
)
@pytest.mark.thinned(3)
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
        whole = sum(tensor.nbytes for tensor in model.state_dict().values())
        return read.total, (memory.live_bytes() - before) / whole, whole


@pytest.mark.parametrize(
    ("name", "kind", "layout", "engine"),
    [
        ("fp8-128", "mixtral", None, "zero3"),
        ("mxfp4", "wide_gpt_oss", None, "fsdp2"),
        ("int4", "mixtral", None, "fsdp2"),
        ("awq", "mixtral", "fused", "zero3"),
        ("eetq", "wide_gpt_oss", None, "zero3"),
        ("eetq", "mixtral", None, "fsdp2"),
    ],
)
@pytest.mark.thinned(3)
def test_each_rank_reads_and_holds_a_quarter(name, kind, layout, engine):
    require_engine(engine)
    path = formats.published(name, kind, layout)
    file = Path(path, "model.safetensors")
    header = int.from_bytes(file.read_bytes()[:8], "little")
    sample = 2 * 128 * 4 * len(formats.stored_bits(path))
    for read, held, whole in ranks(world=4).run(held_and_read, path, engine, patches=patches_for(path)):
        assert whole == pytest.approx(formats.stored_bytes(path), rel=0.01)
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


@pytest.mark.parametrize(("case", "engine"), each([*AS_PUBLISHED, NF4[1], NF4[4]], ENGINES))
@pytest.mark.thinned(5)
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


@pytest.mark.parametrize(
    ("case", "engine"),
    each([AS_PUBLISHED[0], MXFP4, *OTHER_LAYOUTS[5:7], OTHER_LAYOUTS[1]], ["none", *ENGINES, "fsdp1"]),
)
@pytest.mark.thinned(5)
def test_the_base_is_written_back_as_it_was(case, engine):
    require_engine("zero3" if engine == "none" else engine)
    run(save_base, case, engine, folder := scratch())
    assert formats.bits_in(folder) == formats.stored_bits(source(*case))
