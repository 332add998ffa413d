"""bitsandbytes' optimizers under FSDP2: each kind of state, other numbers of ranks, and what is refused."""

import functools

import pytest
import torch

from bitsandbytes_ext import _moments
from tests.support import fsdp, jobs, optimizers, resuming
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ranks, require, scratch


def run(setup, optim, resume=None, world=2, **options):
    """The output folder, the losses and the kinds of state."""
    optimizers.require_optimizers()
    folder, resume = scratch(), resume and f"{resume}/checkpoint-2"
    group = ranks(world=world)
    return folder, *group.run(optimizers.train, checkpoint("whole_blocks"), folder, setup, optim, resume, **options)[0]


straight_run = functools.cache(run)


def assert_resumes_exactly(setup, optim, **options):
    first, *straight = run(setup, optim, **options)
    second, *resumed = run(setup, optim, first, **options)
    assert resumed == straight
    assert resuming.adapter(f"{second}/checkpoint-5") == resuming.adapter(f"{first}/checkpoint-5")
    return straight


@cases(
    "setup,optim",
    fast=[],
    slow=[("fsdp2_sharded", "paged_adamw_8bit"), ("fsdp2_full", "ademamix_8bit"), ("fsdp2_sharded", "lion_8bit")],
    rest=[
        ("fsdp2_sharded", "adamw_bnb_8bit"),
        ("fsdp2_full", "paged_adamw_32bit"),
        ("fsdp2_sharded", "ademamix"),
        ("fsdp2_full", "paged_lion_32bit"),
        ("fsdp2_full", "rmsprop_bnb_8bit"),
    ],
)
def test_each_optimizer_trains_as_without_an_engine_and_resumes(setup, optim):
    losses, kinds = assert_resumes_exactly(setup, optim)
    _, expected, expected_kinds = run("no_engine", optim, world=1, save_strategy="no")
    assert losses == pytest.approx(expected, abs=2e-3 if "8bit" in optim else 1e-4)
    assert kinds == expected_kinds and losses[-1] < losses[0] - 0.3


@pytest.mark.gpu
@cases("setup,optim", fast=[("fsdp2_full", "paged_adamw_8bit"), ("fsdp2_sharded", "paged_adamw_32bit")])
def test_large_shards_are_paged_also_after_resuming(setup, optim):
    large = {**optimizers.RANKS, "up_proj": 1101}  # bitsandbytes pages from 100,000 values on.
    losses, kinds = assert_resumes_exactly(setup, optim, ranks=large)
    assert ("torch.uint8" if "8bit" in optim else "torch.float32", True) in kinds
    assert losses == pytest.approx(run("zero3", optim, ranks=large, save_strategy="no")[1], abs=2e-3)


@cases("setup,world", fast=[], slow=[("fsdp2_sharded", 3), ("fsdp2_full", 1)], rest=[("fsdp2_full", 3)])
def test_8bit_state_resumes_on_another_number_of_ranks(setup, world):
    first, straight, kinds = straight_run(setup, "adamw_8bit")
    _, resumed, resumed_kinds = run(setup, "adamw_8bit", first, world, ignore_data_skip=True)  # All rows are alike.
    assert resumed == pytest.approx(straight, abs=2e-4) and resumed_kinds == kinds


def moments_after_a_step(file):
    """Loads the file into an unsharded optimizer, and takes a step without a gradient."""
    import bitsandbytes

    saved = torch.load(file, weights_only=True)
    states = [saved["state"][name] for group in saved["param_groups"] for name in group["params"]]
    parameters = [torch.zeros_like(state["state1"], device=jobs.DEVICE, requires_grad=True) for state in states]
    optimizer = bitsandbytes.optim.AdamW8bit([{"params": parameters}, {"params": []}])
    optimizer.load_state_dict(saved)
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for parameter, state in zip(parameters, states, strict=True):
        assert state["state1"].any() and optimizer.state[parameter]["step"] == 3
        torch.testing.assert_close(optimizer.state[parameter]["state1"].cpu(), 0.9 * state["state1"])
    return len(states)


@pytest.mark.slow
def test_the_saved_state_opens_without_quantshard():
    folder, *_ = straight_run("fsdp2_full", "adamw_8bit")
    assert ranks("stock").run(moments_after_a_step, f"{folder}/checkpoint-2/optimizer.bin") == [16, 16]


def step(name, unsharded_state=False):
    import bitsandbytes
    from torch.distributed.fsdp import fully_shard

    def stepped(layer):
        optimizer = getattr(bitsandbytes.optim, name)(layer.parameters(), lr=0.1)
        layer(torch.ones(64, device=jobs.DEVICE)).sum().backward()
        optimizer.step()
        return optimizer

    plain, sharded = (torch.nn.Linear(64, 64, device=jobs.DEVICE) for _ in range(2))
    fully_shard(sharded, mesh=torch.distributed.init_device_mesh(jobs.DEVICE, (2,)))
    assert fsdp.is_sharded(sharded)
    optimizer = stepped(sharded)
    if unsharded_state:
        optimizer.load_state_dict(stepped(plain).state_dict())


@cases("name,unsharded_state,cause", fast=[("LAMB", False, "max_unorm"), ("Adam8bit", True, "saved without FSDP2")])
def test_what_shards_cannot_serve_is_refused(name, unsharded_state, cause):
    optimizers.require_optimizers()
    errors = ranks().errors(step, name, unsharded_state)
    assert all(error.startswith("UnsupportedSetupError") and cause in error for error in errors)


@pytest.mark.parametrize("signed", [True, False])
def test_a_moment_keeps_its_bits_through_float32(signed):
    require("bitsandbytes>=0.50")
    from bitsandbytes import functional

    table, generator = functional.create_dynamic_map(signed=signed), torch.Generator().manual_seed(0)
    values = torch.randn(999, 257, generator=generator) * torch.logspace(-12, 2, 999)[:, None]
    values[:2] = 0
    codes, state = functional.quantize_blockwise(values if signed else values.abs(), table, blocksize=_moments.BLOCK)
    decoded = _moments.decode(codes, state.absmax, table)
    assert torch.equal(decoded, functional.dequantize_blockwise(codes, state))
    assert torch.equal(_moments.decode(*_moments.encode(decoded, table), table), decoded)
