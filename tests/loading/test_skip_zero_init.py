"""`quantshard.skip_zero_init` keeps models out of `zero.Init`, on every release, with or without the patches."""

import pytest
import torch
import transformers as tf

import quantshard
from tests.support import jobs, zero3
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ranks

deepspeed = pytest.importorskip("deepspeed")


def partitioned(model):
    return {hasattr(parameter, "ds_id") for parameter in model.parameters()}


def build():
    return tf.AutoModel.from_config(tf.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=8))


def nest():
    with zero3.configured() as config:
        with quantshard.skip_zero_init():
            with pytest.raises(KeyError), quantshard.skip_zero_init():
                raise KeyError
            with deepspeed.zero.Init(config_dict_or_path=config):
                explicit = torch.nn.Linear(2, 2)
            inside = build()
        return partitioned(explicit), partitioned(inside), partitioned(build())


class Parent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.before = torch.nn.Linear(2, 2)
        with quantshard.skip_zero_init():
            vars(self)["teacher"] = build()
        self.after = torch.nn.Linear(2, 2)


def inside_an_open_init():
    with zero3.configured() as config, deepspeed.zero.Init(config_dict_or_path=config):
        parent = Parent()
    return partitioned(parent), partitioned(parent.teacher), partitioned(torch.nn.Linear(2, 2))


def load_floats(path):
    expected = jobs.bits_of(jobs.load(path, bits=None))
    with zero3.configured(), quantshard.skip_zero_init():
        model = jobs.load(path, bits=None)
    return partitioned(model), jobs.bits_of(model) == expected


@pytest.mark.parametrize("way", ["stock", "patched"])
def test_skip_zero_init_nests_and_survives_an_exception(way):
    assert ranks(way).run(nest) == [({False}, {False}, {True})] * 2


@pytest.mark.parametrize("way", ["stock", "patched"])
def test_skip_zero_init_suspends_an_open_zero_init(way):
    assert ranks(way).run(inside_an_open_init) == [({True}, {False}, {False})] * 2


@pytest.mark.parametrize("way", ["stock", "patched"])
def test_every_rank_gets_all_the_weights(way):
    assert ranks(way).run(load_floats, checkpoint()) == [({False}, True)] * 2


def load_quantized(path):
    with zero3.configured(), quantshard.skip_zero_init():
        return {"<share" in repr(parameter) for parameter in jobs.load(path).parameters()}


def test_a_quantized_load_inside_is_still_sharded():
    assert ranks().run(load_quantized, checkpoint()) == [{True}] * 2
