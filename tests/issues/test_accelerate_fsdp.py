"""New heads, scales, embeddings and checkpoints of a 4-bit model under FSDP. No public report; see the drafts."""

from types import MethodType

import pytest
import torch
from parameterized import parameterized
from transformers.modeling_outputs import CausalLMOutput

from tests.support import fsdp, jobs, memory, trainers
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike
from tests.support.ranks import each_way, ranks, require, scratch, shows_fault


def new_head(path):
    def build():
        torch.manual_seed(0)
        return jobs.load(path, auto="AutoModelForSequenceClassification", num_labels=4)

    expected = build().score.weight
    accelerator = fsdp.accelerator(2)
    head = fsdp.prepare(accelerator, build())[0].score.weight.full_tensor()
    return [ours.equal(theirs) for ours, theirs in zip(head.chunk(2), expected.chunk(2), strict=True)]


@parameterized.expand(each_way())
def test_every_shard_of_a_new_head_is_initialised(way):
    require("transformers>=5")
    if torch.cuda.device_count() == 1 and way == "stock":
        pytest.skip("ranks that share a GPU are all local rank 0")
    # The sharded load would hide the fault, as it broadcasts rank 0's head itself.
    parts = ranks(way).run(new_head, checkpoint(), patches={"skip": ["fsdp_shard_on_load"]})
    assert parts == [[True, not shows_fault(way, "fsdp2_sync_new_weights")]] * 2


def test_weights_that_only_rank_0_has_end_every_rank():
    require("transformers>=4.45,<5", "accelerate>=1.6")
    if torch.cuda.device_count() == 1:
        pytest.skip("ranks that share a GPU are all local rank 0")
    for error in ranks().errors(new_head, checkpoint(), seconds=60, patches={"skip": ["fsdp_shard_on_load"]}):
        assert "Upgrade to transformers 5" in error


def held_after_prepare(path, version):
    size = memory.model_bytes(jobs.load(path))
    before = memory.live_bytes()
    accelerator = fsdp.accelerator(version, efficient=False)
    prepared = fsdp.prepare(accelerator, jobs.add_lora(jobs.load(path), r=1))
    held = (memory.live_bytes() - before) / size
    del prepared
    return held


@parameterized.expand(each_way(1, 2))
def test_scales_are_sharded(way, version):
    require("accelerate>=1.6" if version == 2 else "accelerate")
    for held in ranks(way).run(held_after_prepare, checkpoint("deep"), version):
        assert held > 0.55 if shows_fault(way, "fsdp_shard_scales") else held < 0.52


def exported(path, version, double):
    expected = jobs.bits_of(jobs.add_lora(jobs.load(path, double=double)))
    accelerator = fsdp.accelerator(version, efficient=False)
    model, _ = fsdp.prepare(accelerator, jobs.add_lora(jobs.load(path, double=double)))
    jobs.loss_of(model).backward()
    state_dict = accelerator.get_state_dict(model)
    return jobs.on_rank0(lambda: ({key: jobs.digest(value) for key, value in state_dict.items()}, expected))


@parameterized.expand(each_way((1, False), (1, True), (2, False), (2, True)))
def test_the_full_state_dict_has_the_scales(way, version, double):
    require("accelerate>=1.6" if version == 2 else "accelerate")
    saved, expected = ranks(way).run(exported, checkpoint(), version, double)[0]
    if shows_fault(way, "fsdp_save_scales"):
        assert not any(key.endswith("absmax") for key in saved)
    else:
        assert saved == expected


def train_t5(path):
    def build():
        model = jobs.load(path, auto="AutoModelForSeq2SeqLM", dtype="float32", storage="uint8")
        return jobs.add_lora(model, "float32", target_modules=["q", "v"]).eval()  # No dropout.

    return fsdp.train_both(build, 2, efficient=False)


@parameterized.expand(each_way())
def test_fsdp2_trains_an_encoder_decoder(way):
    require("torch>=2.13", "accelerate>=1.15")
    if shows_fault(way, "fsdp2_shared_embeddings"):
        assert all("another FSDP group" in error for error in ranks(way).errors(train_t5, checkpoint("t5")))
    else:
        assert_trains_alike(ranks(way).run(train_t5, checkpoint("t5")))


def train_with_a_fused_loss(path):
    def forward(self, input_ids, labels, skip_logits=None, **kwargs):
        """Uses the head as Liger does, whose kernels need a GPU."""
        logits = self.model(input_ids).last_hidden_state @ self.lm_head.weight.t()
        return CausalLMOutput(loss=self.loss_function(logits, labels, self.config.vocab_size))

    def build():
        model = jobs.load(path, dtype="float32", storage="uint8")
        model.forward = MethodType(forward, model)
        return jobs.add_lora(model, "float32")

    return fsdp.train_both(build, 2, efficient=False)


@parameterized.expand(each_way())
def test_fsdp2_gathers_the_head_for_a_fused_loss(way):
    require("torch>=2.8", "accelerate>=1.15")
    if shows_fault(way, "fsdp2_fused_loss"):
        errors = ranks(way).errors(train_with_a_fused_loss, checkpoint())
        assert all("mixed torch.Tensor and DTensor" in error for error in errors), errors
    else:
        assert_trains_alike(ranks(way).run(train_with_a_fused_loss, checkpoint()))


def train_under_fsdp1(path, folder, resume=None):
    args = trainers.arguments("fsdp1", folder, max_steps=4, save_strategy="steps", save_steps=2, bf16=False)
    trainer = trainers.trainer(jobs.add_lora(jobs.load(path), task_type="CAUSAL_LM"), args)
    trainer.train(resume_from_checkpoint=resume)
    trainers.assert_engine(trainer, "fsdp1")
    torch.distributed.barrier()
    return trainers.losses(trainer)


@parameterized.expand(each_way())
def test_fsdp1_resumes_with_the_trained_adapter(way):
    require("transformers>=5", "peft>=0.22")
    folder = scratch()
    straight = ranks(way).run(train_under_fsdp1, checkpoint(), folder, seconds=90)[0]
    resumed = ranks(way).run(train_under_fsdp1, checkpoint(), scratch(), f"{folder}/checkpoint-2", seconds=90)[0]
    if shows_fault(way, "fsdp_checkpoint_adapter"):
        assert resumed[2] == straight[0]
    else:
        assert resumed == straight
