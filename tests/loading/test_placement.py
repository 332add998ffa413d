"""An engine chooses a placement for each parameter, and the load reads each one's shard accordingly."""

from tests.support import experts, fsdp, jobs
from tests.support.ranks import ranks, require_engine


def experts_held(path):
    from quantshard.distributed import Placement, local_shard
    from quantshard.engines.fsdp import common
    from quantshard.nn import quantized_weights
    from quantshard.patching import patcher

    def by_expert(usual, group, module, name):
        is_stack = name in ("gate_up_proj", "down_proj")
        return Placement(group, module._parameters[name].nbytes // 8) if is_stack else usual(group, module, name)

    fsdp.configure(2)
    expected = jobs.bits_of(jobs.load(path))
    with patcher.wrapping(common.FSDP, "placement", by_expert):
        model = jobs.load(path)
    assert jobs.bits_of(model) == expected
    shards = [(weight.is_stack, local_shard(weight.tensor)) for weight in quantized_weights(model)]
    assert all(shard.fits_group for is_stack, shard in shards if not is_stack)
    return {8 * len(shard.span) / shard.shape.numel() for is_stack, shard in shards if is_stack}


def test_a_stack_can_be_cut_between_experts():
    require_engine("fsdp2")
    assert ranks(world=3).run(experts_held, experts.source("gptq", "mixtral")) == [{3}, {3}, {2}]
