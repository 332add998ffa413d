"""https://github.com/deepspeedai/DeepSpeed/issues/5575: the engine moves an unpartitioned model to each GPU."""

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized

from tests.support import jobs, zero3
from tests.support.ranks import WAYS, each_way, ranks, shows_fault

deepspeed = pytest.importorskip("deepspeed")


class Stack(torch.nn.Module):
    was_moved = False

    def __init__(self, width):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(16)))
        self.register_buffer("offset", torch.full((3,), 0.1))

    def to(self, *args, **kwargs):
        self.was_moved = True
        return super().to(*args, **kwargs)


def initialize(partly=False, width=8):
    torch.manual_seed(dist.get_rank())
    model = Stack(width)
    if partly:
        deepspeed.zero.Init(module=model.layers[0].bfloat16(), config_dict_or_path=zero3.config())
    if torch.cuda.is_available():
        torch.cuda.empty_cache()  # A block that an earlier case left may be larger than asked for, and counts in full.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    deepspeed.initialize(model=model, config=zero3.config())
    peak = (torch.cuda.max_memory_allocated() - before) / (16 * width**2 * 2) if torch.cuda.is_available() else None
    return {"moved": model.was_moved, "peak": peak, "bits": jobs.bits_of(model), "on": model.offset.device.type}


@parameterized.expand(each_way(False, True))
def test_the_full_model_is_not_moved_and_ends_up_as_unpatched(way, partly):
    fault = shows_fault(way, "engine_partition_detection") and not partly
    for result, stock in zip(ranks(way).run(initialize, partly), ranks("stock").run(initialize, partly), strict=True):
        assert result["moved"] == fault
        assert (result["bits"], result["on"]) == (stock["bits"], stock["on"])


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
def test_the_peak_is_a_shard_and_a_tensor(way):
    ranks(way).close()  # What other cases leave in the allocator and in DeepSpeed's globals moves the peak.
    ranks(way).run(initialize)  # A process's first engine also allocates what it keeps for good.
    for result in ranks(way).run(initialize, width=2048):
        assert result["peak"] >= 1 if way == "stock" else result["peak"] < 0.5 + 2 / 16, result["peak"]
