"""With tokens sent to the experts' ranks, training gives what it gives in one process, on the model's twin."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import experts, jobs
from tests.support.cases import cases
from tests.support.dispatching import (
    PREFETCH,
    SENDING,
    Job,
    assert_said,
    choices,
    full,
    like_twin,
    route_to,
    run,
    trained,
)
from tests.support.ranks import require

AWQ, GPTQ, FP8, MXFP4 = ("awq", "mixtral"), ("gptq", "qwen3_moe"), ("fp8", "deepseek_v3"), ("mxfp4", "gpt_oss")
NF4, LLAMA4 = ("nf4", "qwen3_moe"), ("fp8", "llama4_text", "fused")
ATTENTION = {"target_modules": ["o_proj"]}
CLIP, TOLERANCE = 0.5, 1e-5


def batch_of(rank, step, part):
    """Lengths differ between ranks and steps. The last rank has next to nothing."""
    is_last = rank == dist.get_world_size() - 1
    return jobs.batch(100 * step + 10 * part + rank, 2 if is_last else 5 + 4 * rank + step)


def assert_close(actual, expected):
    """Each tensor, relative to its own size. One that should be zero, such as a router's gradient, is only small."""
    floor = 0.05 * max(each.norm() for each in expected.values())
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name] - value).norm() <= TOLERANCE * max(value.norm(), floor), name


def train_like_the_twin(
    path, engine, checkpointing=None, accumulation=1, expert=None, lora=None, loading=None, piece=None, **settings
):
    """Three steps, since ZeRO-3 prefetches from the third on."""
    from quantshard.nn.moe import dispatch
    from quantshard.patching import patcher

    def adapted(model):
        if expert is not None:
            route_to(model, expert)
        return experts.adapted(model, **lora or {})

    def build():
        jobs.enable_checkpointing(model := experts.load(path, **loading or {}), checkpointing)
        return like_twin(adapted(model), twin)

    twin, world, parts = adapted(experts.twin(path)), dist.get_world_size(), range(accumulation)
    optimizer = torch.optim.SGD(jobs.trainable(twin), lr=0.05)
    with contextlib.ExitStack() as stack:
        lines = stack.enter_context(choices())
        if piece is not None:
            stack.enter_context(patcher.overriding(dispatch, _MIN_PIECE_BYTES=piece))
        job = Job(stack, engine, build, accumulation, CLIP, **(PREFETCH if engine == "zero3" else {}) | settings)
        for step in range(3):
            by_rank = [[twin(**batch_of(rank, step, part)).loss for part in parts] for rank in range(world)]
            torch.stack([*itertools.chain(*by_rank)]).mean().backward()
            losses = job.step(
                [batch_of(dist.get_rank(), step, part) for part in parts],
                lambda: assert_close(
                    {name: full(each, gradient=True) for name, each in trained(job.model).items()},
                    {name: each.grad for name, each in trained(twin).items()},
                ),
            )
            assert losses == pytest.approx([each.item() for each in by_rank[dist.get_rank()]], abs=TOLERANCE)
            assert torch.nn.utils.clip_grad_norm_(jobs.trainable(twin), CLIP) > CLIP
            optimizer.step()
            optimizer.zero_grad()
        assert_close({name: full(each) for name, each in trained(job.model).items()}, trained(twin))
    assert_said(lines, SENDING)


@cases(
    "case, engine, world, options",
    fast=[
        (FP8, "zero3", 3, {"checkpointing": "plain", "accumulation": 2}),
        (MXFP4, "fsdp2", 3, {"checkpointing": "reentrant", "accumulation": 2}),
        (NF4, "fsdp2", 2, {"expert": 7, "checkpointing": "plain", "piece": 0}),
        (LLAMA4, "zero3", 2, {}),
    ],
    slow=[
        (AWQ, "zero3", 4, {"expert": 0, "checkpointing": "reentrant", "piece": 0}),
        (GPTQ, "fsdp2", 4, {"lora": ATTENTION}),
        (NF4, "zero3", 3, {"lora": ATTENTION, "checkpointing": "reentrant"}),
        (MXFP4, "zero3", 4, {"expert": 3, "piece": 0, "loading": {"experts_implementation": "eager"}}),
        (LLAMA4, "fsdp2", 3, {"checkpointing": "plain", "piece": 0}),
        (FP8, "zero3", 2, {"skip": ["zero3_gather_by_layer"], "piece": 0, "expert": 1}),
        (NF4, "zero3", 3, {"skip": ["zero3_shard_scales"]}),
    ],
    rest=[
        *(
            (case, engine, world, {"checkpointing": "plain"})
            for case, engine, world in [
                (("int4-zeros", "llama4_text", "fused"), "zero3", 4),
                (("nvfp4", "gpt_oss", "fused"), "fsdp2", 4),
                (("eetq", "mixtral"), "zero3", 3),
                (("mixed", "qwen3_moe"), "fsdp2", 3),
                (("nf4", "llama4_text"), "fsdp2", 4),
                (("nf4", "gpt_oss"), "zero3", 4),
            ]
        ),
        (AWQ, "fsdp2", 3, {"expert": 4, "loading": {"experts_implementation": "batched_mm"}}),
        (NF4, "fsdp2", 3, {"skip": ["fsdp_shard_scales"]}),
        (FP8, "zero3", 2, {"stage3_max_live_parameters": 1000, "checkpointing": "reentrant"}),
        (GPTQ, "zero3", 2, {"stage3_max_live_parameters": 10**9, "stage3_max_reuse_distance": 10**9}),
    ],
)
def test_losses_gradients_and_clipped_updates_match_one_process(case, engine, world, options):
    run(train_like_the_twin, case, engine, world=world, **options)


class Exchanges(TorchDispatchMode):
    """Inside the block, `ranks` gets the ranks of each all-to-all that carries tokens."""

    def __init__(self):
        super().__init__()
        self.ranks = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(hasattr(each, "placements") for each in types):
            return NotImplemented
        if "all_to_all_single" in operator.name():
            group = dist.distributed_c10d._resolve_process_group(args[3]) if isinstance(args[3], str) else args[3]
            self.ranks.add(tuple(dist.get_process_group_ranks(group)))
        return operator(*args, **(kwargs or {}))


def hybrid(path, engine):
    from accelerate import ParallelismConfig

    with Exchanges() as exchanges:
        train_like_the_twin(path, engine, parallelism=ParallelismConfig(dp_replicate_size=2, dp_shard_size=2))
    return exchanges.ranks


@pytest.mark.slow
def test_with_hybrid_sharding_tokens_stay_in_the_shard_group():
    require("accelerate>=1.10")
    assert run(hybrid, MXFP4, "fsdp2", world=4) == [{(0, 1)}] * 2 + [{(2, 3)}] * 2


def losses_in_bfloat16(path, engine):
    def build():
        jobs.enable_checkpointing(model := experts.load(path, "bfloat16"), "plain")
        return experts.adapted(model, "bfloat16")

    with contextlib.ExitStack() as stack, choices() as lines:
        settings = {**PREFETCH, "overlap_comm": True} if engine == "zero3" else {}
        job = Job(stack, engine, build, dtype="bfloat16", **settings)
        return [job.step([batch_of(dist.get_rank(), step % 2, 0)])[0] for step in range(8)], lines


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
@pytest.mark.parametrize("case", [FP8, MXFP4, NF4, LLAMA4], ids=lambda case: "-".join(case))
def test_over_nccl_with_prefetch_the_losses_are_those_of_gathering(case, engine):
    # In this DeepSeek a last bit can change a token's route, and so the loss by 0.1. With peft's own bits none does.
    common = ["fused_lora"] if case == FP8 else []
    sent, gathered = (run(losses_in_bfloat16, case, engine, skip=common + each) for each in ([], ["expert_parallel"]))
    assert SENDING in sent[0][1][0] and not gathered[0][1]
    for (losses, _), (expected, _) in zip(sent, gathered, strict=True):
        assert losses == pytest.approx(expected, abs=0.03)
