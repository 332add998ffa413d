"""ZeRO-3 with LoRA spends its time on small collectives (hiyouga/LlamaFactory#9528), and leaf modules, the usual
cure, fail after frozen embeddings (deepspeedai/DeepSpeed#5008).
"""

import pytest
import torch
from parameterized import parameterized

from tests.support import jobs, steps, traffic, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike
from tests.support.ranks import Failure, each_way, have, ranks, shows_fault

pytest.importorskip("deepspeed")


def gathers_per_layer(path, storage, checkpointing):
    with zero3.configured(**steps.AUTO) as settings:
        engine = zero3.initialize(steps.qlora(path, checkpointing, storage), settings)
        zero3.train(engine, 3)
        with traffic.Collectives() as seen:
            zero3.train(engine, 1)
    return len(seen.gathers) / len(steps.layers_of(engine))


@cases("way, storage, checkpointing", fast=each_way(("uint8", "plain")), rest=each_way(("bfloat16", "reentrant")))
def test_a_step_gathers_each_layer_at_most_four_times(way, storage, checkpointing):
    if way != "patched" and not have("deepspeed>=0.20"):
        checkpointing = "reentrant"  # The other kind fails there.
    for count in ranks(way).run(gathers_per_layer, checkpoint("tall"), storage, checkpointing):
        assert (count > 4) == shows_fault(way, "zero3_gather_by_layer"), count


def train_with_checkpointing(path):
    return zero3.train_both(lambda: steps.qlora(path, "plain"), steps=3)


def test_non_reentrant_checkpointing_trains_on_every_release():
    assert_trains_alike(ranks().run(train_with_checkpointing, checkpoint()))


def collectives_to_start(path):
    with zero3.configured() as settings:
        model = steps.qlora(path, storage="bfloat16", r=1, target_modules=["q_proj", "v_proj"])
        with traffic.Collectives() as seen:
            zero3.initialize(model, settings)
    return seen.count / len(jobs.trainable(model))


@parameterized.expand(each_way())
def test_the_engine_starts_without_a_collective_for_each_adapter_tensor(way):
    for count in ranks(way).run(collectives_to_start, checkpoint("tall")):
        assert count >= 2 if shows_fault(way, "zero3_start_quickly") else count < 0.5


def norms_per_adapter(path):
    with zero3.configured(reduce_bucket_size=10**6) as settings:
        engine = zero3.initialize(steps.qlora(path), settings)
        loss = jobs.loss_of(engine)
        with traffic.Operators() as seen:
            engine.backward(loss)
            engine.step()
    return seen.calls["linalg_vector_norm"] / len(jobs.trainable(engine))


@parameterized.expand(each_way())
def test_small_gradients_are_measured_together(way):
    for count in ranks(way).run(norms_per_adapter, checkpoint()):
        assert count >= 1 if shows_fault(way, "zero3_update_in_bulk") else 0 < count < 0.1


def current_streams():
    from deepspeed.accelerator import get_accelerator

    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        inside = get_accelerator().current_stream()
    return inside == side, get_accelerator().current_stream() == torch.cuda.current_stream()


@pytest.mark.gpu
def test_the_current_stream_follows_torchs():
    assert ranks().run(current_streams) == [(True, True)] * 2


def train_with_leaves(path, bits):
    from deepspeed.utils import set_z3_leaf_modules

    def build():
        model = steps.qlora(path, storage="bfloat16", bits=bits)
        set_z3_leaf_modules(model, [type(steps.layers_of(model)[0])])
        return model if bits else model.to(jobs.DEVICE)

    return zero3.train_both(build)


@parameterized.expand(each_way(4, None))
def test_leaf_modules_train_after_frozen_embeddings(way, bits):
    if shows_fault(way, "zero3_leaf_first_layer"):
        outcomes = ranks(way).attempt(train_with_leaves, checkpoint(), bits)
        ranks(way).close()
        assert all(isinstance(outcome, Failure) for outcome in outcomes), outcomes
        assert any(text in outcomes[0].error for text in ("tensor a (0)", "cannot be set as a leaf")), outcomes[
            0
        ].error
    else:
        assert_trains_alike(ranks(way).run(train_with_leaves, checkpoint(), bits), exact=bits is not None)
