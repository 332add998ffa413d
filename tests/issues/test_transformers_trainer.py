"""Trainer's loss scale, its retries and its resuming of adapters. The drafts link the reports that are known."""

import pytest
from parameterized import parameterized

from tests.support import heads, resuming, retries
from tests.support.checkpoints import checkpoint
from tests.support.ranks import Failure, each_way, ranks, require, require_engine, scratch, shows_fault


@parameterized.expand(each_way())
def test_a_classifiers_loss_does_not_grow_with_ranks_or_accumulation(way):
    require("transformers>=4.57")  # Before that, the count of labels is not global by default.
    loss, norm, _ = ranks("stock", 1).run(heads.step, scratch(), "classifier")[0]
    factor = 4 if shows_fault(way, "trainer_mean_loss") else 1
    result = ranks(way).run(heads.step, scratch(), "classifier", accumulation=2)[0]
    assert result[:2] == pytest.approx((factor * loss, factor * norm), rel=1e-3)


@parameterized.expand(each_way((None, "forward", 2), ("fsdp2", "backward", 1)))
def test_a_retry_is_the_run_at_the_smaller_batch(way, engine, place, step):
    require("transformers>=5" if engine else "transformers>=4.46")
    require_engine(engine)
    job = retries.train, checkpoint(), scratch(), engine
    expected = ranks(way).run(*job, bits=None)[0]
    retried = ranks(way).attempt(*job, [place] * 2, step, bits=None, seconds=60)[0]
    if not shows_fault(way, "trainer_clean_retry"):
        assert retried == expected
    elif isinstance(retried, Failure):  # On older releases.
        assert engine and "couldn't be switched to its sharded version" in retried.error
    else:
        assert retried != pytest.approx(expected, abs=1e-3)


@parameterized.expand(each_way())
def test_p_tuning_resumes(way):
    straight, resumed = resuming.straight_and_resumed("no_engine", "p_tuning_mlp", way, way)
    if shows_fault(way, "trainer_resume_prompt_encoder"):
        assert resumed[0][2] > straight[0][2] + 0.5
    else:
        assert resumed == straight


@parameterized.expand(each_way())
def test_an_adapter_that_transformers_holds_resumes(way):
    resuming.require_resuming()
    job = "no_engine", "loaded_by_transformers"
    if shows_fault(way, "trainer_resume_adapter"):
        with pytest.raises(pytest.fail.Exception, match="Can't find a checkpoint index"):
            resuming.straight_and_resumed(*job, way, way)
    else:
        straight, resumed = resuming.straight_and_resumed(*job, way, way)
        assert resumed == straight
