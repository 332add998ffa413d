"""Once every diff is merged, the runtime patches that stay on do no harm."""

import pytest

from tests.merged.whole_job import STORAGES, assert_as_with_the_patches_alone, states
from tests.support.ranks import ranks
from tools import diffs


def test_no_patch_stands_down_for_a_name_that_has_changed():
    found = ranks("renamed").run(states)[0]
    assert {found[diff.id] for diff in diffs.every_diff()} == {"applied"}


def test_the_patches_that_others_need_stay_on_until_those_are_skipped():
    found = ranks("default").run(states)[0]
    assert (found["zero3_partition_on_load"], found["release_4bit_weights"]) == ("applied", "upstream")
    found = ranks("default").run(states, patches={"skip": ["shard_quantized_checkpoints"]})[0]
    assert found["zero3_partition_on_load"] == "upstream"


@pytest.mark.parametrize("engine", STORAGES)
@pytest.mark.parametrize("way", ["renamed", "default"])
def test_nor_does_it_with_patches_on_top_of_their_own_diffs(way, engine):
    assert_as_with_the_patches_alone(way, engine)
