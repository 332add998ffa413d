"""Saving a model or an adapter under ZeRO-3, and loading or merging what was saved."""

import os
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized

from tests.support import jobs, zero3
from tests.support.checkpoints import checkpoint
from tests.support.ranks import (
    ranks,
    require,
    require_modules_to_save,
    scratch,
)

pytest.importorskip("deepspeed")


def save_with_none(path, folder):
    with zero3.configured():
        jobs.load(path).save_pretrained(folder, state_dict=None)


def test_none_as_every_ranks_state_dict_is_refused():
    first, second = ranks().attempt(save_with_none, checkpoint(), scratch(), seconds=30)
    assert "without that argument" in first.error
    assert second is None


def save_given(path, folder, adapter):
    with zero3.configured() as config:
        model = jobs.add_lora(jobs.load(path)) if adapter else jobs.load(path)
        zero3.initialize(model, config)
        model.save_pretrained(folder, state_dict=model.state_dict())


@parameterized.expand([(True,), (False,)])
def test_a_state_dict_of_empty_tensors_is_refused(adapter):
    folder = scratch()
    assert all("is empty" in error for error in ranks().errors(save_given, checkpoint(), folder, adapter))
    assert not os.listdir(folder)


def save_as_accelerate_documents(path, folder, adapter):
    def build():
        return jobs.add_lora(jobs.load(path)) if adapter else jobs.load(path)

    import deepspeed

    jobs.on_rank0(build().save_pretrained, f"{folder}/whole")
    with zero3.configured() as config:
        engine = deepspeed.initialize(model=build(), config=config)[0]
        state_dict = engine._zero3_consolidated_16bit_state_dict()  # What Accelerator.get_state_dict returns.
        engine.module.save_pretrained(f"{folder}/sharded", is_main_process=dist.get_rank() == 0, state_dict=state_dict)


@parameterized.expand([(True, "adapter_model.safetensors"), (False, "model.safetensors")])
def test_saving_with_a_state_dict_that_only_rank_0_has(adapter, name):
    folder = scratch()
    ranks().run(save_as_accelerate_documents, checkpoint(), folder, adapter, seconds=30)
    assert Path(folder, "sharded", name).read_bytes() == Path(folder, "whole", name).read_bytes()


def load_saved_adapter(path, folder, way):
    import deepspeed

    model = jobs.add_lora(jobs.load(path), modules_to_save=["lm_head"] if way == "peft" else None)
    with torch.no_grad():
        model.get_input_embeddings().weight.mul_(2)
    jobs.on_rank0(model.save_pretrained, folder, save_embedding_layers=True)

    def build():
        if way == "transformers":
            return jobs.load(folder)
        options = {"low_cpu_mem_usage": True} if way == "peft_by_assignment" else {}
        return peft.PeftModel.from_pretrained(jobs.load(path), folder, is_trainable=True, **options)

    with zero3.configured() as config:
        loaded = build()
        loss = jobs.loss_of(deepspeed.initialize(model=loaded, config=config)[0]).item()
    return loss, jobs.loss_of(zero3.cast_as_configured(build())).item(), jobs.loss_of(model).item()


@parameterized.expand(["peft", "peft_by_assignment", "transformers"])
def test_a_saved_adapter_loads_with_its_embeddings(way):
    require("peft>=0.13" if way == "peft_by_assignment" else "peft")
    if way == "peft":
        require_modules_to_save()
    for loss, unsharded, before_saving in ranks().run(load_saved_adapter, checkpoint(), scratch(), way):
        assert loss == unsharded
        assert loss == pytest.approx(before_saving, abs=0.01)


def train_and_save(path, folder):
    with zero3.configured() as config:
        model = jobs.add_lora(jobs.load(path), init_lora_weights=True)
        zero3.train(zero3.initialize(model, config), 1)
        model.save_pretrained(folder)


def merge_into_the_unquantized_base(path, folder):
    """The loss of the unquantized base without the adapter, with it, and after peft has merged it."""
    model = peft.PeftModel.from_pretrained(jobs.load(path, bits=None, dtype="float32").to(jobs.DEVICE), folder)
    with model.disable_adapter():
        without = jobs.loss_of(model).item()
    return without, jobs.loss_of(model).item(), jobs.loss_of(model.merge_and_unload()).item()


def test_a_small_adapter_survives_a_merge_into_the_unquantized_base():
    folder = scratch()
    ranks().run(train_and_save, checkpoint(), folder)
    without, unmerged, merged = ranks("stock").run(merge_into_the_unquantized_base, checkpoint(), folder)[0]
    assert merged == pytest.approx(unmerged, abs=1e-4)
    assert merged < without - 0.01


def save_after_applying_the_rest(path, folder):
    import quantshard

    quantshard.apply_patches()
    jobs.on_rank0(jobs.load(path).save_pretrained, f"{folder}/whole")
    with zero3.configured() as config:
        model = jobs.load(path)
        zero3.initialize(torch.nn.ModuleList([model]), config)
        model.save_pretrained(f"{folder}/sharded")


def test_the_order_in_which_patches_went_in_does_not_matter():
    folder = Path(scratch())
    ranks().run(save_after_applying_the_rest, checkpoint(), folder, patches={"only": ["zero3_partition_on_load"]})
    assert (folder / "sharded/model.safetensors").read_bytes() == (folder / "whole/model.safetensors").read_bytes()
