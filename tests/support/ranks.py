"""Long-lived groups of real ranks. A launch costs seconds of imports, so each group runs many cases.

A group runs the libraries in one of these ways: `stock`, `patched` (quantshard), `diff` (a copy of the libraries that
has some of our diffs, quantshard never imported), `both` (those diffs, and quantshard for the rest), `default` (the
same, with the patches that keep others on) or `renamed` (every runtime patch on top of its own diff).
"""

import contextlib
import functools
import multiprocessing
import os
import shutil
import tempfile
import time
from dataclasses import dataclass
from multiprocessing import forkserver
from multiprocessing.connection import Listener, wait
from pathlib import Path

import pytest
import torch

from tests.support import merged, worker
from tools import launch

ROOT = Path(__file__).parents[2]
SCRATCH = Path(tempfile.gettempdir()) / f"quantshard-tests-{os.getpid()}"
WAYS = os.environ.get("QUANTSHARD_TEST_WAYS", "stock,patched").split(",")

UNFUSED = {"skip": ["fused_lora"]}
"""The `patches` with which a LoRA layer has the bits of peft's own."""

left_out = []
"""Patches that every case goes without, whatever it asks for."""

expected_faults = set()
"""The patches for which `shows_fault` has been true, so that a test has taken its symptom branch."""

_groups = {}


@dataclass
class Failure:
    """An exception on a rank: its `Type: message`, and its traceback."""

    error: str
    traceback: str


class Ranks:
    """A process group whose ranks are new Python processes, and run the functions that a test sends."""

    def __init__(self, way, world):
        self.key = way, world
        folder = Path(scratch())
        self.log = folder / "log"
        self.log.touch()
        listeners = [Listener(str(folder / str(rank))) for rank in range(world)]
        self.processes = self.start(way, world, str(folder))
        self.pipes = [listener.accept() for listener in listeners]

    def start(self, way, world, folder):
        path = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        if way in merged.WAYS:
            path.insert(0, merged.site())
        env = {"PYTHONPATH": os.pathsep.join(path), **worker.ENVIRONMENT}
        with self.log.open("wb") as output:
            return launch.start(world, ["-um", "tests.support.worker", way, folder], env, output)

    def attempt(self, case, *args, patches=None, seconds=240, **kwargs):
        """Each rank's result of `case(*args, **kwargs)`, or its `Failure`. `patches` goes to `apply_patches`."""
        logged = self.log.stat().st_size
        keepers = merged.keepers() if self.key[0] == "both" else ()
        patches = {**(patches or {}), "skip": [*(patches or {}).get("skip", ()), *left_out, *keepers]}
        outcomes, deadline = {}, time.monotonic() + seconds
        try:
            for pipe in self.pipes:
                pipe.send((case.__module__, case.__name__, args, kwargs, patches))
            while waiting := [pipe for pipe in self.pipes if pipe not in outcomes]:
                ready = wait(waiting, deadline - time.monotonic())
                if not ready:
                    raise TimeoutError
                for pipe in ready:
                    value, failure = pipe.recv()
                    outcomes[pipe] = Failure(*failure) if failure else value
                    if failure:
                        deadline = min(deadline, time.monotonic() + 60)
        except (TimeoutError, EOFError, OSError) as error:
            self.close()
            failures = "\n".join(outcome.traceback for outcome in outcomes.values() if isinstance(outcome, Failure))
            pytest.fail(f"a rank hung or died ({error!r})\n{failures}\n{self.log.read_text()[-3000:]}", pytrace=False)
        self.output = self.log.read_bytes()[logged:].decode(errors="replace")
        for outcome in outcomes.values():
            if isinstance(outcome, Failure) and outcome.error.startswith("SkipTest"):
                pytest.skip(outcome.error)
        return [outcomes[pipe] for pipe in self.pipes]

    def run(self, case, *args, **kwargs):
        """Each rank's result of `case(*args, **kwargs)`. The test fails if any rank raises, hangs or dies."""
        outcomes = self.attempt(case, *args, **kwargs)
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                pytest.fail(outcome.traceback, pytrace=False)
        return outcomes

    def errors(self, case, *args, **kwargs):
        """Each rank's error, as `Type: message`; every rank must fail."""
        outcomes = self.attempt(case, *args, **kwargs)
        assert all(isinstance(outcome, Failure) for outcome in outcomes), outcomes
        return [outcome.error for outcome in outcomes]

    def close(self):
        launch.stop(self.processes)
        self.forget()

    def forget(self):
        if _groups.get(self.key) is self:
            del _groups[self.key]


def start_fork_server():
    """Starts the process that CPU ranks are forked from, if need be. It imports the libraries in the background."""
    forkserver.set_forkserver_preload(["tests.support.preload"])
    forkserver.ensure_running()


class ForkedRanks(Ranks):
    """A process group of CPU ranks, forked from a process that has already imported the libraries."""

    def start(self, way, world, folder):
        start_fork_server()
        context = multiprocessing.get_context("forkserver")
        environments = launch.rank_environments(world, gpus=0)
        processes = [context.Process(target=worker.forked, args=(way, folder, env)) for env in environments]
        for process in processes:
            process.start()
        return processes

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.forget()


def fresh_cpu_ranks(way="patched", world=2):
    """A group for one `with` block, which a case may break. It is forked after the imports, so it starts at once."""
    return contextlib.closing(ForkedRanks(way, world))


def ranks(way="patched", world=2):
    """The long-lived group of `world` ranks that runs the libraries in this way. It starts on first use."""
    if (way, world) not in _groups:
        can_fork = way in ("stock", "patched") and not torch.cuda.is_available()
        _groups[way, world] = (ForkedRanks if can_fork else Ranks)(way, world)
    return _groups[way, world]


def close_all(way):
    for group in [group for group in _groups.values() if group.key[0] == way]:
        group.close()


def scratch():
    """A new empty folder, which is deleted at the end of the test run."""
    SCRATCH.mkdir(exist_ok=True)
    return tempfile.mkdtemp(dir=SCRATCH)


def shut_down():
    for group in list(_groups.values()):
        group.close()
    shutil.rmtree(SCRATCH, ignore_errors=True)


@functools.cache
def _installed_versions():
    """Cached, because reading the metadata takes 20 ms and nearly every test asks."""
    from quantshard.patching import requirements

    return requirements.installed_versions()


def needed(patch_id):
    """Whether the installed releases have the patch's fault. Skips the test if the patch cannot apply to them."""
    from quantshard.patching import registry, requirements

    state, reason = requirements.rule_out(registry.all_patches()[patch_id], _installed_versions()) or ("", "")
    if state in ("unavailable", "incompatible"):
        pytest.skip(reason)
    return state != "upstream"


def shows_fault(way, patch_id):
    """Whether ranks that run this way lack the patch's fix, so that a test must assert the symptom."""
    is_missing = (
        way == "stock"
        or patch_id in left_out
        or (way == "diff" and not merged.has(patch_id))
        or (way == "both" and patch_id in merged.keepers())
    )
    has_fault = needed(patch_id) and is_missing
    if has_fault:
        expected_faults.add(patch_id)
    return has_fault


def have(requirement):
    """Whether a requirement such as `peft>=0.18` is met."""
    from quantshard.patching import requirements

    return requirements.satisfied(requirement, _installed_versions())


def require(*requirements):
    """Skips the test unless every requirement is met."""
    for requirement in requirements:
        if not have(requirement):
            pytest.skip(f"needs {requirement}")


def require_engine(engine):
    require(*{"zero3": ["deepspeed"], "fsdp2": ["accelerate>=1.6", "torch>=2.8"]}.get(engine, []))


def each_way(*cases):
    """Test cases `(way, *case)`, for every case in every way of running the libraries."""
    return [(way, *(case if isinstance(case, tuple) else (case,))) for case in cases or [()] for way in WAYS]


def require_8bit(bits):
    """Skips an 8-bit case on releases where it fails unpatched too, in transformers under ZeRO-3 or in peft."""
    if bits == 8:
        require("transformers>=4.57", "peft>=0.18")


def require_modules_to_save():
    if have("deepspeed>=0.17,<0.19"):
        pytest.skip("modules_to_save fails on this DeepSpeed unpatched too")


def require_peft_to_dequantize():
    if not torch.cuda.is_available():
        require("peft>=0.18")  # Older ones do it on CUDA.
