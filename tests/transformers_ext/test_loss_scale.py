"""Trainer's loss and gradients are those of the whole batch, however ranks and accumulation steps divide it."""

import pytest

from tests.support import heads
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ranks, require, require_engine, require_modules_to_save, scratch


def assert_as_in_one_batch(kind, engine=None, world=2, **options):
    require("transformers>=4.57")  # Before that, the count of labels is not global by default.
    expected = ranks("stock", 1).run(heads.step, scratch(), kind, **options)[0]
    for result in ranks(world=world).run(heads.step, scratch(), kind, engine, accumulation=2, **options):
        # Under FSDP2, older releases log the norm of one rank's shards. The evaluation loss shows the update.
        compared = slice(None, None, 2 if engine == "fsdp2" else 1)
        assert result[compared] == pytest.approx(expected[compared], rel=1e-3)


@pytest.mark.parametrize("kind", heads.KINDS)
def test_each_kind_of_loss_under_ddp(kind):
    if kind in ("masked_lm", "encoder_decoder", "cpt", "mixture"):
        require("transformers>=5")  # Before, these take no keywords, or other inputs.
    assert_as_in_one_batch(kind)


def test_accumulation_in_one_process():
    assert_as_in_one_batch("tokens", world=1)


@pytest.mark.parametrize("engine", ["zero3", "fsdp1", "fsdp2"])
def test_a_4_bit_classifier_under_each_engine(engine):
    require("transformers>=5")
    require_engine(engine)
    if engine == "zero3":
        require_modules_to_save()
    assert_as_in_one_batch("classifier", engine, path=checkpoint("whole_blocks"))


def test_a_router_loss_under_zero3():
    require("transformers>=5", "deepspeed")
    assert_as_in_one_batch("mixture", "zero3")


def test_without_averaging_across_devices():
    assert_as_in_one_batch("classifier", average_tokens_across_devices=False)


def test_label_smoothing():
    assert_as_in_one_batch("classifier", label_smoothing_factor=0.1)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("causal_lm", {}),
        ("classifier", {"loss_function": heads.summed_loss}),
        ("own_sum", {}),
        ("own_sum", {"engine": "zero3"}),
    ],
)
def test_a_sum_or_a_loss_that_uses_the_count_stays_as_it_is(kind, options):
    require("transformers>=4.46")
    require_engine(options.get("engine"))
    stock, patched = (
        ranks(way).run(heads.step, scratch(), kind, accumulation=2, **options) for way in ("stock", "patched")
    )
    assert patched == stock


@pytest.mark.parametrize("kind", ["causal_lm", "tokens"])
@pytest.mark.rest
def test_a_compiled_model(kind):
    require("transformers>=5", "torch>=2.11")
    expected = ranks("stock", 1).run(heads.step, scratch(), kind)[0]
    result = ranks(world=1).run(heads.step, scratch(), kind, accumulation=2, compiled=True)[0]
    assert result == pytest.approx(expected, rel=1e-3)
