"""transformers loads a stale copy of a tensor, and not the one that the index names.

It is reported for vLLM, with a published checkpoint: https://github.com/vllm-project/vllm/pull/54230
"""

import contextlib

from parameterized import parameterized
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from tests.support import jobs, zero3
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require, require_engine, shows_fault
from tests.support.stale_copies import LINEAR, with_copies


def wrong_tensors(path, clean, bits=None, sharded=False):
    expected = jobs.bits_of(jobs.load(clean, bits=bits))
    with zero3.configured() if sharded else contextlib.nullcontext():
        assert is_deepspeed_zero3_enabled() == sharded
        found = jobs.bits_of(model := jobs.load(path, bits=bits))
    if bits is None:
        assert {hasattr(parameter, "ds_id") for parameter in model.parameters()} == {sharded}
    return [key for key in expected if found[key] != expected[key]]


@parameterized.expand(each_way((None, False), (None, True), (4, False), (4, True)))
def test_the_index_chooses_between_copies(way, bits, sharded):
    require_engine("zero3" if sharded else None)
    expected = [LINEAR] if shows_fault(way, "follow_checkpoint_index") else []
    assert ranks(way).run(wrong_tensors, with_copies("overlay"), checkpoint(), bits, sharded) == [expected] * 2


@parameterized.expand(each_way("safetensors", "bin"))
def test_an_equal_copy_may_be_in_any_file(way, suffix):
    require(*["torch>=2.6"] * (suffix == "bin"))
    expected = [LINEAR] if shows_fault(way, "follow_checkpoint_index") else []
    path = with_copies("overlay, and an equal copy", suffix)
    assert ranks(way).run(wrong_tensors, path, checkpoint()) == [expected] * 2


@parameterized.expand(each_way())
def test_files_with_stale_copies_of_each_others_tensors_are_refused(way):
    for outcome in ranks(way).attempt(wrong_tensors, with_copies("stale both ways"), checkpoint()):
        if shows_fault(way, "follow_checkpoint_index"):
            assert outcome == [LINEAR]
        else:
            assert f"{LINEAR} in b.safetensors" in str(outcome) or "norm.weight in a.safetensors" in str(outcome)


@parameterized.expand(each_way())
def test_a_tensor_is_found_if_the_index_names_a_file_without_it(way):
    assert ranks(way).run(wrong_tensors, with_copies("stale index"), checkpoint()) == [[], []]
