"""Each kind of published model plans, loads at 1/N, saves, trains as its unquantized twin does, and merges."""

import contextlib
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers as tf

from quantshard.cli import main
from tests.mapping.test_plan_agrees import planned_bytes
from tests.support import dispatching, jobs, memory, merging, zero3
from tests.support.cases import cases
from tests.support.families.releases import RELEASES
from tests.support.families.writing import auto_class, released
from tests.support.ranks import ranks, require_engine, scratch

FAST = ["DeepSeek-V4", "Kimi-K2", "MiniMax-M3-MXFP8", "Nemotron-3.5-NVFP4"]
each_release = cases("name", fast=FAST, slow=[name for name in RELEASES if name not in FAST])


def load(path, dtype=torch.float32):
    return getattr(tf, auto_class(path)).from_pretrained(path, dtype=dtype)


def add_adapter(model, dtype="float32"):
    """On all linear layers and on the experts, whichever way peft has to name those."""
    stacks = {"nemotron_h": ["experts.up_proj", "experts.down_proj"]}
    stacks = stacks.get(model.config.model_type, ["experts.gate_up_proj", "experts.down_proj"])
    has_experts = any("Experts" in type(module).__name__ for module in model.modules())
    options = {"target_modules": "all-linear", "target_parameters": stacks if has_experts else None}
    if model.config.model_type == "llama4":  # Its published experts are modules, which the twin's are not.
        options["target_modules"] = r".*language_model.*(self_attn|shared_expert)\.\w+_proj"
    jobs.enable_checkpointing(model, "plain")
    return jobs.add_lora(model, dtype, r=2, lora_alpha=1, **options)


def batch_of(rank):
    """The lengths lie on either side of the 128 tokens that DeepSeek-V4 compresses at once."""
    return jobs.batch(rank, length=[132, 7][rank])


def train(path, engine, adapter_folder):
    """The losses and adapter of two steps under the engine, and the losses and last logits of the twin."""
    twin = add_adapter(load(f"{path}/twin").to(jobs.DEVICE))
    with contextlib.ExitStack() as stack:
        job = dispatching.Job(stack, engine, lambda: dispatching.like_twin(add_adapter(load(path)), twin))
        losses = [job.step([batch_of(dist.get_rank())])[0] for _ in range(2)]
        job.model.save_pretrained(adapter_folder)

    optimizer, expected = torch.optim.SGD(jobs.trainable(twin), lr=0.05), []
    for _ in range(2):
        by_rank = [twin(**batch_of(rank), use_cache=False).loss for rank in range(2)]
        torch.stack(by_rank).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(by_rank[dist.get_rank()].item())
    with torch.no_grad():
        return losses, expected, twin.eval()(**batch_of(1), use_cache=False).logits.cpu().numpy()


@each_release
def test_it_trains_under_both_engines_and_merges(name):
    path = released(name)
    for engine in ("zero3", "fsdp2"):
        require_engine(engine)
        outcomes = ranks().run(train, path, engine, adapter := scratch(), patches={"strict": True})
        for losses, expected, _ in outcomes:
            assert losses == pytest.approx(expected, abs=2e-4), engine
            assert abs(losses[1] - losses[0]) > 1e-3
        out = merging.merged(path, adapter, "--dtype", "float32")
        assert not Path(out, "hf_quant_config.json").exists()
        model = merging.load(out, auto_class(path), torch.float32)
        with torch.no_grad():
            logits = model(batch_of(1)["input_ids"].cpu(), use_cache=False).logits
        torch.testing.assert_close(logits, torch.from_numpy(outcomes[0][2]), atol=2e-3, rtol=0)


def step_in_bfloat16(path, engine):
    """The losses of two steps on a few tokens, the twin's first, and what was said about the experts."""
    settings = {"dtype": "bfloat16"} if engine == "zero3" else {"mixed_precision": "bf16"}
    twin, batch = add_adapter(load(f"{path}/twin").to(jobs.DEVICE)), jobs.batch(dist.get_rank(), length=8)

    def build():
        return dispatching.like_twin(add_adapter(load(path, torch.bfloat16)), twin)

    with contextlib.ExitStack() as stack, dispatching.choices() as said:
        job = dispatching.Job(stack, engine, build, **settings)
        losses = [job.step([batch])[0] for _ in range(2)]
    return losses, twin(**batch, use_cache=False).loss.item(), said


@each_release
def test_it_trains_in_bfloat16_and_its_experts_stay_on_their_ranks(name):
    path = released(name)
    has_experts = any("experts" in key or ".moe." in key for key in merging.tensors_in(path))
    for engine in ("zero3", "fsdp2"):
        require_engine(engine)
        (losses, expected, said), _ = ranks().run(step_in_bfloat16, path, engine, patches={"strict": True})
        assert losses[0] == pytest.approx(expected, abs=0.1) and losses[1] < losses[0], engine
        # Llama 4's published experts are separate modules, which are gathered.
        assert [dispatching.SENDING in line for line in said] == [name != "Llama-4-FP8"] * has_experts, (engine, said)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["DeepSeek-V4", "MiniMax-M3-MXFP8", "MiMo-V2-Flash", "Step-3.7-Flash-FP8", "Qwen3.6-MoE-NVFP4"]
)
def test_on_a_gpu_each_kind_of_layer_trains_and_merges(name):
    test_it_trains_under_both_engines_and_merges(name)
    test_it_trains_in_bfloat16_and_its_experts_stay_on_their_ranks(name)


def load_and_save(path, folder):
    with zero3.configured():
        load(path, torch.bfloat16)  # Its imports allocate and read too.
        before = memory.live_bytes()
        with memory.bytes_read(path) as read:
            model = load(path, torch.bfloat16)
        held = memory.live_bytes() - before
        model.save_pretrained(folder)
    return read.total, held, sum(parameter.nbytes for parameter in model.parameters())


@each_release
def test_it_is_held_at_a_third_as_planned_and_saved_as_it_was(name, capsys):
    require_engine("zero3")
    path, saved, configs = released(name), scratch(), scratch()
    for file in Path(path).glob("*.json"):
        shutil.copy(file, configs)
    size = Path(path, "model.safetensors").stat().st_size
    for read, held, loaded in ranks(world=3).run(load_and_save, path, saved, patches={"strict": True}):
        assert read / size < 0.55  # The headers and small tensors count for much at these sizes.
        assert held / loaded == pytest.approx(1 / 3, abs=0.02)
        assert planned_bytes(path) == pytest.approx(loaded, rel=0.005)
        assert planned_bytes(configs) == pytest.approx(loaded, rel=0.01)

    stored, written = merging.tensors_in(path), merging.tensors_in(saved)
    assert written.keys() == stored.keys()
    for key, tensor in stored.items():  # transformers keeps some 16-bit tensors in float32.
        is_widened = (tensor.dtype, written[key].dtype) == (torch.bfloat16, torch.float32) and "_scale" not in key
        assert jobs.digest(written[key]) == jobs.digest(tensor.float() if is_widened else tensor), key
    assert merging.contents(saved).get("hf_quant_config.json") == merging.contents(path).get("hf_quant_config.json")
    assert planned_bytes(saved) == planned_bytes(path)

    for targets in ("all-linear", "attention"):
        main(["plan", configs, "--gpus", "2", "--seq-len", "256", "--lora-targets", targets])
        assert "A step of 1 x 256 tokens peaks" in capsys.readouterr().out
