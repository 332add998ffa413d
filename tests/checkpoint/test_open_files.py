"""Only so many checkpoint files stay open at a time."""

import os
from pathlib import Path

from safetensors.torch import load_file

from tests.support.checkpoints import checkpoint


def test_more_files_than_may_stay_open(monkeypatch):
    from quantshard.checkpoint.stored_tensor import index_files

    monkeypatch.setattr("quantshard.checkpoint.files._MOST_OPEN", 1)
    files = list(map(str, Path(checkpoint(layout="sharded")).glob("*.safetensors")))
    before, index = len(os.listdir("/proc/self/fd")), index_files(files)
    assert len(files) > 2 and len(os.listdir("/proc/self/fd")) <= before + 1
    assert all(index[key][...].equal(value) for file in files for key, value in load_file(file).items())
