"""While tokens travel, the CPU does not wait for them, and the next layer's weights are already on their way."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import experts, jobs
from tests.support.dispatching import SENDING, Job, assert_said, choices, run

FP8 = "fp8", "mixtral"


def started(stack, path):
    """A job under FSDP2 after its first step, and its layers. It sends tokens unless that patch is skipped."""
    from quantshard.patching import patcher

    job = Job(stack, "fsdp2", lambda: experts.adapted(experts.load(path), target_modules=["o_proj"]))
    with choices() as lines:
        job.step([jobs.batch(length=4)])
    layers = job.model.get_base_model().model.layers
    assert all(hasattr(parameter, "placements") for parameter in layers.parameters())
    if patcher.is_applied("expert_parallel"):
        assert_said(lines, SENDING)
    return job, layers


class CollectivesInOrder(TorchDispatchMode):
    """Inside the block, `events` gets "gather" for each all-gather, and "tokens" for each all-to-all of tokens."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(hasattr(each, "placements") for each in types):
            return NotImplemented
        self.events += ["gather"] * ("allgather" in operator.name())
        self.events += ["tokens"] * ("all_to_all_single" in operator.name())
        return operator(*args, **(kwargs or {}))


def noting_reads(events):
    """Inside the block, `events` gets "read" each time that the CPU reads a tensor's values."""
    from quantshard.patching import patcher

    tolist = torch.Tensor.tolist
    return patcher.overriding(torch.Tensor, tolist=lambda tensor: events.append("read") or tolist(tensor))


def events_of_the_layers(path, engine):
    events = []
    with contextlib.ExitStack() as stack:
        job, layers = started(stack, path)
        for layer in layers:
            layer.register_forward_pre_hook(lambda *args: events.append("|"), prepend=True)
        layers[-1].register_forward_hook(lambda *args: events.append("|"))
        with CollectivesInOrder(events), noting_reads(events):
            job.taken(**jobs.batch(length=16), use_cache=False)
    return [each.split() for each in " ".join(events).split("|")[1:-1]]


@pytest.mark.slow
def test_a_layer_reads_its_routing_before_tokens_leave_and_gathers_the_next_layer_first():
    for layers in run(events_of_the_layers, FP8, "fsdp2"):
        assert all(each[-2:] == ["tokens", "tokens"] for each in layers)
        assert [each.count("gather") for each in layers] == [2, *[1] * (len(layers) - 2), 0]


def skip_the_last_layer(job, layers, batch):
    job.model.config.num_hidden_layers -= 1
    job.taken(**batch, use_cache=False)
    job.model.config.num_hidden_layers += 1


def interrupt_before_the_last_layer(job, layers, batch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with layers[-2].self_attn.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        job.taken(**batch, use_cache=False)


def logits_after(path, engine, short_pass, below_root):
    """The last layer's adapter changes between a pass that does not reach that layer and a pass that runs it."""
    with contextlib.ExitStack() as stack:
        (job, layers), batch = started(stack, path), jobs.batch(length=4)
        with torch.no_grad():
            short_pass(job, layers, batch)
            for parameter in jobs.trainable(layers[-1]):
                parameter.add_(0.1)
            model = job.model.get_base_model() if below_root else job.taken  # peft's `generate` calls the former.
            return model(**batch, use_cache=False).logits.cpu().numpy()


@pytest.mark.slow
@pytest.mark.parametrize("short_pass", [skip_the_last_layer, interrupt_before_the_last_layer])
@pytest.mark.parametrize("below_root", [False, True])
def test_a_prefetch_that_no_layer_used_does_not_reach_the_next_pass(short_pass, below_root):
    sent, gathered = (
        run(logits_after, FP8, "fsdp2", short_pass, below_root, skip=skip) for skip in ([], ["expert_parallel"])
    )
    torch.testing.assert_close(sent, gathered, atol=1e-4, rtol=0)


def sharded_after_unshard(path, engine):
    """Which parameters of the second layer are still sharded once a hook on the first has asked for it."""
    found = {}

    def unshard(*args):
        layers[1].unshard()
        found.update({name: hasattr(each, "placements") for name, each in layers[1].named_parameters()})

    with contextlib.ExitStack() as stack:
        job, layers = started(stack, path)
        layers[0].register_forward_hook(unshard)
        job.step([jobs.batch(length=4)])
    return found


@pytest.mark.slow
def test_a_script_that_unshards_a_prefetched_layer_gets_its_experts_too():
    for found in run(sharded_after_unshard, FP8, "fsdp2"):
        assert "mlp.experts.down_proj" in found and not any(found.values())
