"""What a sharded load prints."""

import os
import re

import transformers as tf
from parameterized import parameterized

from tests.support import jobs, zero3
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ranks, require_engine


def load(path, bars=True):
    """The bytes that each update of the bar has brought it to."""
    from tqdm.auto import tqdm

    counts, update = [], tqdm.update
    tqdm.update = lambda bar, n=1: (update(bar, n), bar.disable or counts.append(bar.n))[0]
    tf.logging.enable_progress_bar() if bars else tf.logging.disable_progress_bar()
    try:
        with zero3.configured():
            jobs.load(path)
        assert tf.logging.is_progress_bar_enabled() == bars
    finally:
        del tqdm.update
        tf.logging.enable_progress_bar()
    return counts


@parameterized.expand(["single", "sharded", "bin"])
def test_one_rank_shows_bytes_and_their_rate_and_logs_one_line(layout):
    require_engine("zero3")
    group, path = ranks(world=3), checkpoint(layout=layout)
    counts, *others = group.run(load, path)
    size = sum(entry.stat().st_size for entry in os.scandir(path) if entry.name.endswith((".safetensors", ".bin")))
    assert others == [[], []]
    assert len(set(counts)) > 10
    assert 0.9 * size < counts[-2] <= counts[-1] == size
    assert re.search(r"Loading shares: 100%.* (\d+k)/\1 .*iB/s", group.output)
    assert group.output.count("Loading shares:   0%|          | 0.00/") == 1
    assert "it/s" not in group.output
    assert group.output.count("quantshard: loaded 0.1 MiB of LlamaForCausalLM for ZeRO-3") == 1


def test_transformers_own_switch_turns_the_bar_off():
    require_engine("zero3")
    assert ranks().run(load, checkpoint(), bars=False) == [[], []]
