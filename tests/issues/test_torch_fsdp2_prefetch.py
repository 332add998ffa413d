"""No report is known: FSDP2 frees the buffer of an unused all-gather that is still running."""

import pytest
import torch
from parameterized import parameterized

from tests.support.ranks import each_way, ranks, require_engine, shows_fault


def is_gathering_after_backward():
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Sequential(torch.nn.Embedding(8, 8).requires_grad_(False), torch.nn.Linear(8, 8)).cuda()
    fully_shard(model[0])
    fully_shard(model[1], reshard_after_forward=False)
    fully_shard(model).set_requires_gradient_sync(False)
    gathers = model._get_fsdp_state()._comm_ctx
    for cycles in (1, 1, 1, 4 * 10**9):  # The first passes load the kernels, which waits for every stream.
        loss = model(torch.arange(8, device="cuda")).sum()
        with torch.cuda.stream(gathers.all_gather_stream):
            torch.cuda._sleep(cycles)  # A slow network.
        loss.backward()
    torch.cuda.current_stream().synchronize()
    is_gathering = not gathers.all_gather_stream.query()
    torch.cuda.synchronize()
    return is_gathering


@parameterized.expand(each_way())
@pytest.mark.gpu
def test_no_all_gather_outlives_its_buffer(way):
    if not torch.cuda.is_available():
        pytest.skip("a CPU has no streams")  # Other tests call this one, whatever its marks.
    require_engine("fsdp2")
    assert ranks(way).run(is_gathering_after_backward) == [shows_fault(way, "fsdp2_wait_for_prefetch")] * 2
