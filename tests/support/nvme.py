"""ZeRO-3's NVMe offload, on DeepSpeed's real asynchronous I/O op. Its first use compiles it."""

import shutil
from pathlib import Path

import pytest

from tests.support import ranks


def require():
    ranks.require("deepspeed>=0.20")
    if not (Path("/usr/include/libaio.h").exists() and shutil.which("c++")):
        pytest.skip("needs libaio-dev and a C++ compiler")


def settings(folder):
    return {"offload_param": {"device": "nvme", "nvme_path": folder, "buffer_size": 2**23, "buffer_count": 5}}
