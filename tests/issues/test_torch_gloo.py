"""No report is known: before torch 2.9, gloo returns the sum where FSDP2 asks for the average."""

import pytest
import torch
from parameterized import parameterized

from tests.support.ranks import each_way, ranks, require, shows_fault


def gradient_of_a_sum():
    from torch.distributed.fsdp import fully_shard

    layer = fully_shard(torch.nn.Linear(2, 2, bias=False))
    layer(torch.ones(1, 2)).sum().backward()
    return layer.weight.grad.to_local().unique().item()


@parameterized.expand(each_way())
def test_fsdp2_averages_gradients_on_cpu_ranks(way):
    require("torch>=2.7")  # Before, FSDP2 does not run on the CPU.
    if torch.cuda.is_available():
        pytest.skip("the ranks use NCCL here")
    assert ranks(way).run(gradient_of_a_sum) == [2 if shows_fault(way, "fsdp2_average_on_gloo") else 1] * 2
