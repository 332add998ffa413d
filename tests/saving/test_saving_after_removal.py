"""A model that is sharded when the patches are removed can still be saved."""

import inspect

import peft
import pytest

import quantshard
from tests.support import engines, formats, jobs
from tests.support.checkpoints import checkpoint
from tests.support.failures import contents
from tests.support.ranks import fresh_cpu_ranks, ranks, require, require_engine, scratch


def save_twice(path, folder, engine, is_trained):
    with engines.under(engine, "bfloat16") as take:
        model = jobs.load(path, storage="uint8")
        assert "<share" in repr(model.lm_head.weight)
        if is_trained:
            taken, backward = take(model := jobs.add_lora(model))
            backward(jobs.loss_of(taken))
        model.save_pretrained(f"{folder}/before")
        quantshard.remove_patches()
        model.save_pretrained(f"{folder}/after")


@pytest.mark.parametrize(
    ("engine", "is_trained", "name"),
    [
        ("zero3", False, None),
        ("zero3", True, None),
        ("fsdp1", True, None),
        ("fsdp2", True, None),
        ("fsdp2", False, "awq"),
    ],
)
def test_the_files_are_those_of_a_save_with_the_patches_on(engine, is_trained, name):
    require_engine(engine)
    ranks().run(save_twice, formats.published(name) if name else checkpoint(), folder := scratch(), engine, is_trained)
    assert any(name.endswith(".safetensors") for name in contents(f"{folder}/before"))
    assert contents(f"{folder}/after") == contents(f"{folder}/before")


def is_restored_with_and_without_the_model(path):
    def is_restored():
        quantshard.remove_patches()
        return "__wrapped__" not in vars(inspect.getattr_static(peft.PeftModel, "save_pretrained"))

    with engines.under("zero3"):
        model = jobs.load(path)
    with_it = is_restored()
    del model
    return with_it, is_restored()


def test_the_libraries_are_restored_once_the_model_is_gone():
    require("deepspeed")
    with fresh_cpu_ranks() as group:
        assert group.run(is_restored_with_and_without_the_model, checkpoint()) == [(False, True)] * 2
