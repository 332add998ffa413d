"""A QLoRA step spends much of its time beside the matmuls. No public report; see the proposal."""

import torch
from parameterized import parameterized

from tests.support import jobs, steps
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, shows_fault


def passes_over_an_output(path):
    """How often a LoRA layer's forward pass copies, scales or adds."""
    layer = steps.layers_of(steps.qlora(path))[0].mlp.up_proj
    hidden = torch.ones(1, 16, layer.in_features, dtype=torch.bfloat16, device=jobs.DEVICE, requires_grad=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        output = layer(hidden)
    events = (each for each in profile.events() if each.name in ("aten::clone", "aten::mul", "aten::add"))
    return sum(list(output.shape) in each.input_shapes for each in events)


@parameterized.expand(each_way())
def test_a_lora_layer_spends_no_pass_on_scaling_and_adding(way):
    for count in ranks(way).run(passes_over_an_output, checkpoint()):
        assert count >= 3 if shows_fault(way, "fused_lora") else count == 0
