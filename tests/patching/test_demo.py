"""`make demo`, on a tiny model."""

import re
import sys

import pytest

from tests.support import commands, trainers
from tests.support.checkpoints import checkpoint

pytest.importorskip("deepspeed")
pytestmark = pytest.mark.slow

EXPECTED = r"""Fine-tuning in 4 bits on 2 ZeRO-3 ranks .*
quantshard: loaded .* \(1 of 2 shares\); .*
  step  4 of 8: loss .*
  step  8 of 8: loss .*
Loading it again, .*

Weights held after from_pretrained
  rank 0: 2 MiB \(stock: 4 MiB\)
  rank 1: 2 MiB \(stock: 4 MiB\)
Loss: .*
Stock peft loads the adapter in out
"""


def test_it_prints_its_progress_and_its_result_and_nothing_else(tmp_path):
    model = trainers.with_tokenizer(checkpoint("deep"), tmp_path / "model")
    result = commands.run(f"{sys.executable} -m tools.demo out --model {model} --steps 8", tmp_path)
    assert re.fullmatch(EXPECTED, result.stdout), result.stdout
    assert result.stderr == ""
