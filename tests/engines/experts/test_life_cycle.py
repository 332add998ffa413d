"""What a script does around the steps still works while tokens are sent: generating, saving, loading and resuming."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint

from tests.support import experts, formats, jobs, memory, resuming, trainers
from tests.support.cases import cases
from tests.support.dispatching import PREFETCH, SENDING, Job, assert_said, choices, like_twin, route_to, run
from tests.support.ranks import scratch

FP8, MXFP4, NF4 = ("fp8", "deepseek_v3"), ("mxfp4", "gpt_oss"), ("nf4", "mixtral")


def start(stack, path, engine, checkpointing=None):
    """A job, and its twin."""

    def build():
        jobs.enable_checkpointing(model := experts.load(path), checkpointing)
        return like_twin(experts.adapted(model), twin)

    twin = experts.adapted(experts.twin(path))
    return Job(stack, engine, build, **PREFETCH if engine == "zero3" else {}), twin


def own_batch():
    return jobs.batch(dist.get_rank(), 4 + 3 * dist.get_rank())


def generated(model, synced_gpus=False):
    prompt = own_batch()["input_ids"]
    return model.generate(prompt, max_new_tokens=2 + 2 * dist.get_rank(), do_sample=False, synced_gpus=synced_gpus)


def assert_same_logits(model, twin):
    torch.testing.assert_close(model(**own_batch()).logits, twin(**own_batch()).logits, atol=1e-5, rtol=0)


def evaluate_and_generate(path, engine):
    with contextlib.ExitStack() as stack, choices() as lines:
        job, twin = start(stack, path, engine, "plain")
        job.taken.eval()
        with torch.inference_mode() if engine == "zero3" else torch.no_grad():
            assert_same_logits(job.taken, twin)
        if engine == "fsdp2":
            torch.distributed.fsdp.register_fsdp_forward_method(job.model, "generate")
        assert generated(job.model, synced_gpus=True).equal(generated(twin))
        # As in DPO: the reference pass comes between the forward and the backward pass.
        job.taken.train()
        loss = job.taken(**own_batch(), use_cache=False).loss
        with torch.no_grad(), job.model.disable_adapter(), twin.disable_adapter():
            assert_same_logits(job.taken, twin)
        job.taken.backward(loss) if engine == "zero3" else loss.backward()
    assert_said(lines, SENDING)


@cases("case, engine", fast=[(MXFP4, "fsdp2")], slow=[(NF4, "zero3")])
def test_evaluation_generation_and_a_reference_pass(case, engine):
    run(evaluate_and_generate, case, engine)


def evaluate_with_the_adapter_on_rank0_only(path, engine):
    with contextlib.ExitStack() as stack, torch.no_grad():
        job, twin = start(stack, path, engine)
        assert_same_logits(job.taken, twin)
        for model in (job.model, twin) if dist.get_rank() else ():
            stack.enter_context(model.disable_adapter())
        assert_same_logits(job.taken, twin)


@cases("case, engine", fast=[(MXFP4, "zero3")], slow=[(NF4, "fsdp2")])
def test_ranks_may_have_different_adapters_active(case, engine):
    run(evaluate_with_the_adapter_on_rank0_only, case, engine)


def unshard_by_hand(path, engine):
    with contextlib.ExitStack() as stack:
        job, twin = start(stack, path, engine, "plain")
        layer = job.model.get_base_model().model.layers[0]
        job.taken(**own_batch(), use_cache=False).loss.backward()
        layer.unshard()  # As a prefetch.
        layer.set_reshard_after_backward(False)
        losses = [job.taken(**own_batch(), use_cache=False).loss for _ in range(2)]
        sum(losses).backward()
        layer.unshard()
        assert not any(hasattr(each, "placements") for each in layer.parameters())
        assert [each.item() for each in losses] == pytest.approx([twin(**own_batch()).loss.item()] * 2, abs=1e-5)


def test_a_script_may_unshard_a_layer_itself():
    run(unshard_by_hand, FP8, "fsdp2")


class SumsInFloat32(torch.overrides.TorchFunctionMode):
    """Gives the CPU the rule of CUDA's autocast for `sum`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_cast = function is torch.Tensor.sum and args[0].dtype == torch.bfloat16
        return function(args[0].float(), *args[1:], **kwargs or {}) if is_cast else function(*args, **kwargs or {})


def loss_under_autocast(path, engine):
    def build():
        route_to(model := experts.load(path, "bfloat16"), 0)
        return experts.adapted(model)

    with contextlib.ExitStack() as stack, torch.no_grad():
        job = Job(stack, engine, build, mixed_precision="bf16")
        stack.enter_context(torch.autocast(jobs.DEVICE, torch.bfloat16))
        with SumsInFloat32() if jobs.DEVICE == "cpu" else contextlib.nullcontext():
            return job.taken(**own_batch()).loss.item()


@pytest.mark.parametrize("device", ["any", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_autocast_a_rank_that_gets_no_tokens_still_gets_its_results(device):
    sent, gathered = (run(loss_under_autocast, FP8, "fsdp2", skip=skip) for skip in ([], ["expert_parallel"]))
    assert sent == pytest.approx(gathered, abs=0.02)


@contextlib.contextmanager
def gathered_by_script(job):
    """As trainers do to generate. ZeRO-3's hooks are taken off, as TRL does it."""
    if job.engine == "zero3":
        offload = job.taken.optimizer.parameter_offload
        with jobs.gathered(job.model.parameters()):
            for hook in (*offload.forward_hooks, *offload.backward_hooks):
                hook.remove()
            yield
            offload._register_deepspeed_module(offload.module)
        return
    units = [each for each in job.model.modules() if hasattr(each, "unshard")]
    with torch.no_grad():
        job.taken(**own_batch())
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    yield
    for unit in units:
        unit.set_reshard_after_forward(True, recurse=False)
        unit.reshard()


def generate_alone(path, engine):
    with contextlib.ExitStack() as stack, choices() as lines:
        job, twin = start(stack, path, engine)
        for is_first in (True, False):
            with gathered_by_script(job):
                if dist.get_rank() == 1:
                    tokens = generated(job.model.eval())
                    assert not is_first or tokens.equal(generated(twin.eval()))
            job.taken.train()
            losses = [job.step([own_batch()])[0] for _ in range(3)]
            assert min(losses) < losses[0]
    assert_said(lines, SENDING)


@cases("engine", fast=["zero3"], slow=["fsdp2"])
def test_one_rank_can_generate_alone_while_a_script_keeps_the_model_gathered(engine):
    run(generate_alone, FP8, engine)


def overwrite_experts(path, engine, folder):
    """The logits at first, with zeros for all experts' bytes, and with those of the beginning loaded again."""

    def logits():
        with torch.no_grad():
            return job.taken(**own_batch()).logits

    with contextlib.ExitStack() as stack:
        job, _ = start(stack, path, engine)
        first = logits()
        stacks = {name: each for name, each in job.model.named_parameters() if each.dtype == torch.uint8}
        if engine == "zero3":
            import deepspeed

            job.taken.save_checkpoint(folder)
            with deepspeed.zero.GatheredParameters(list(stacks.values()), modifier_rank=0):
                for each in stacks.values() if dist.get_rank() == 0 else ():
                    each.data.zero_()
            changed = logits()
            job.taken.load_checkpoint(folder)
        else:
            checkpoint.save(stacks, checkpoint_id=folder)
            job.model.load_state_dict({name: torch.zeros_like(each) for name, each in stacks.items()}, strict=False)
            changed = logits()
            checkpoint.load(stacks, checkpoint_id=folder)  # In place.
        return [each.cpu().numpy() for each in (first, changed, logits())]


@cases("case, engine", fast=[(MXFP4, "fsdp2")], slow=[(NF4, "zero3")])
def test_new_values_of_the_experts_reach_the_copies_on_other_ranks(case, engine):
    sent, gathered = (
        run(overwrite_experts, case, engine, scratch(), world=3, skip=skip) for skip in ([], ["expert_parallel"])
    )
    torch.testing.assert_close(sent, gathered, atol=1e-5, rtol=0)
    assert abs(sent[0][0] - sent[0][1]).max() > 1e-3 and (sent[0][0] == sent[0][2]).all()


def train_with_trainer(path, engine, folder, resume, fsdp_config):
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    args = trainers.arguments(engine, folder, fsdp_config=fsdp_config, bf16=False, **options)
    with choices() as lines:
        trainer = trainers.trainer(experts.adapted(experts.load(path)), args)
        trainer.train(resume_from_checkpoint=resume)
    return trainers.losses(trainer), lines


@cases(
    "case, setup, gathers_first",
    fast=[],
    slow=[(MXFP4, "zero3", True), (NF4, "zero3", False), (MXFP4, "fsdp2_sharded", False), (NF4, "fsdp2_full", True)],
    among=itertools.product([MXFP4, NF4], ["zero3", "fsdp2_sharded", "fsdp2_full"], [True, False]),
)
def test_a_checkpoint_of_one_way_resumes_the_other_way(case, setup, gathers_first):
    (engine, settings), folder, results = resuming.SETUPS[setup], scratch(), []
    for gathers, output, resume in [
        (gathers_first, folder, None),
        (not gathers_first, scratch(), f"{folder}/checkpoint-2"),
    ]:
        skip = ["expert_parallel"] * gathers
        losses, lines = run(train_with_trainer, case, engine, output, resume, settings, world=3, skip=skip)[0]
        assert [SENDING in line for line in lines] == [True] * (not gathers)
        results.append(losses)
    assert results[1] == pytest.approx(results[0], abs=2e-4) and len(set(results[0])) == 4


def save_base_after_a_pass(path, engine, folder):
    import deepspeed

    from tests.support import zero3

    with zero3.configured() as config, choices() as lines, torch.no_grad():
        model = experts.load(path, "bfloat16")
        deepspeed.initialize(model=model, config=config)[0](**own_batch())
        model.save_pretrained(folder)
    assert_said(lines, SENDING)


def test_the_base_is_written_back_as_it_was():
    run(save_base_after_a_pass, MXFP4, "zero3", folder := scratch())
    assert formats.bits_in(folder) == formats.stored_bits(experts.source(*MXFP4))


def copied_bytes(path, engine):
    """What the first pass leaves behind, over the size of one expert of each layer."""
    from quantshard.nn import quantized_weights

    with contextlib.ExitStack() as stack, torch.no_grad():
        job, _ = start(stack, path, engine)
        before = memory.live_bytes()
        job.taken(**own_batch(), use_cache=False)
        size = sum(each.decoder.nbytes for each in quantized_weights(job.model) if each.is_stack)
        return (memory.live_bytes() - before) / (size / 8)


@cases("case, world, most", fast=[(FP8, 2, 0.01)], slow=[(FP8, 3, 0.7), (MXFP4, 2, 0.5), (NF4, 4, 0.01)])
def test_a_rank_copies_only_what_its_shard_lacks(case, world, most):
    assert max(run(copied_bytes, case, "zero3", world=world)) <= most


def rows_at_a_time(path, engine):
    """Returns the most rows that this rank's experts took at once, and the bytes that autograd kept of a pass."""
    from quantshard.nn.moe import dispatch
    from quantshard.patching import patcher

    def run_with(piece_bytes):
        rows = [0]
        with (
            patcher.overriding(dispatch, _MIN_PIECE_BYTES=piece_bytes),
            module.act_fn.register_forward_hook(lambda _, args, output: rows.append(len(output))),
        ):
            before = memory.live_bytes()
            with torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: each):
                loss = job.taken(**jobs.batch(length=32), use_cache=False).loss
            kept = memory.live_bytes() - before
            loss.backward()
        return max(rows), kept

    with contextlib.ExitStack() as stack:
        job, _ = start(stack, path, engine)
        module = job.model.get_base_model().model.layers[0].mlp.experts.get_base_layer()
        route_to(job.model, 0)
        job.step([own_batch()])
        return run_with(2**28), run_with(0)


@pytest.mark.slow
def test_a_rank_that_gets_four_times_its_part_works_in_pieces():
    (whole, kept_whole), (piece, kept_in_pieces) = run(rows_at_a_time, FP8, "fsdp2", world=4)[0]
    assert (whole, piece) == (4 * 64, 2 * 64) and kept_in_pieces < 0.7 * kept_whole


def train_after_removal(path, engine, removes):
    import quantshard

    with contextlib.ExitStack() as stack:
        job, _ = start(stack, path, engine)
        losses = [job.step([own_batch()])[0] for _ in range(3)]
        if removes:
            quantshard.remove_patches()
        return losses + [job.step([own_batch()])[0] for _ in range(2)]


@cases("engine", fast=[], slow=["zero3", "fsdp2"])
def test_a_model_keeps_training_after_the_patches_are_removed(engine):
    without, with_patches = (run(train_after_removal, FP8, engine, removes) for removes in (True, False))
    torch.testing.assert_close(without, with_patches, atol=1e-5, rtol=0)
