"""Runs whole command lines as a user types them, with this environment activated."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ranks import ROOT
from tools import launch

QUANTSHARD = f"{sys.executable} -m quantshard"


def environment(*paths, **variables):
    own = launch.rank_environments(2)[0]
    env = {key: own[key] for key in ("DS_ACCELERATOR", "GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS") if key in own}
    env["MASTER_PORT"] = own["MASTER_PORT"]
    env["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [*paths, ROOT, os.environ.get("PYTHONPATH")])))
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, **env, **variables}


def attempt(line, folder, env=None, seconds=400):
    """`$PORT` in the line stands for a free port."""
    env = env or environment()
    words = shlex.split(line.replace("$PORT", env["MASTER_PORT"]))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(words, cwd=folder, env=env, text=True, start_new_session=True, **pipes) as process:
        try:
            output = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # A launcher then stops its workers.
            pytest.fail(f"timed out: {line}\n{process.communicate()[1][-4000:]}", pytrace=False)
    return subprocess.CompletedProcess(words, process.returncode, *output)


def run(line, folder, env=None):
    result = attempt(line, folder, env)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-12000:]
    return result


def probed(line, folder, **variables):
    """The output of a job on two ranks, and what `probing` noted on each."""
    env = environment(ROOT / "tests/support/probe", PROBE_FOLDER=str(folder), USE_HUB_KERNELS="0", **variables)
    result = run(line, folder, env)
    return result.stdout + result.stderr, [json.loads(Path(folder, f"rank{n}.json").read_text()) for n in range(2)]
