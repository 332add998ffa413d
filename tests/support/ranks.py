"""Long-lived groups of real ranks. A launch costs seconds of imports, so each group runs many cases.

A group runs the libraries in one of these ways: `stock`, `patched` (quantshard), `diff` (a copy of the libraries that
has some of our diffs, quantshard never imported), `both` (those diffs, and quantshard for the rest), `default` (the
same, with the patches that keep others on) or `renamed` (every runtime patch on top of its own diff).
"""

import contextlib
import multiprocessing
import os
import shutil
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Listener, wait
from pathlib import Path

import pytest
import torch

from tests.support import merged, worker
from tools import launch

ROOT = Path(__file__).parents[2]
SCRATCH = Path(tempfile.gettempdir()) / f"quantshard-tests-{os.getpid()}"
WAYS = os.environ.get("QUANTSHARD_TEST_WAYS", "stock,patched").split(",")

left_out = []
"""Patches that every case goes without, whatever it asks for."""

_groups = {}


@dataclass
class Failure:
    error: str
    traceback: str


class Ranks:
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


class ForkedRanks(Ranks):
    def start(self, way, world, folder):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.support.preload"])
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
    if (way, world) not in _groups:
        can_fork = way in ("stock", "patched") and not torch.cuda.is_available()
        _groups[way, world] = (ForkedRanks if can_fork else Ranks)(way, world)
    return _groups[way, world]


def close_all(way):
    for group in [group for group in _groups.values() if group.key[0] == way]:
        group.close()


def scratch():
    SCRATCH.mkdir(exist_ok=True)
    return tempfile.mkdtemp(dir=SCRATCH)


def shut_down():
    for group in list(_groups.values()):
        group.close()
    shutil.rmtree(SCRATCH, ignore_errors=True)


def needed(patch_id):
    """Whether these releases have the patch's fault, going by its record. Skips where it cannot apply."""
    from quantshard.patching import registry, requirements

    state, reason = requirements.rule_out(registry.all_patches()[patch_id], requirements.installed_versions()) or (
        "",
        "",
    )
    if state in ("unavailable", "incompatible"):
        pytest.skip(reason)
    return state != "upstream"


def shows_fault(way, patch_id):
    is_left_out = (way == "diff" and not merged.has(patch_id)) or (way == "both" and patch_id in merged.keepers())
    return needed(patch_id) and (way == "stock" or is_left_out)


def have(requirement):
    from quantshard.patching import requirements

    return requirements.satisfied(requirement, requirements.installed_versions())


def require(*requirements):
    for requirement in requirements:
        if not have(requirement):
            pytest.skip(f"needs {requirement}")


def require_engine(engine):
    require(*{"zero3": ["deepspeed"], "fsdp2": ["accelerate>=1.6", "torch>=2.8"]}.get(engine, []))


def each_way(*cases):
    """Arguments for `parameterized.expand`: every case in every way."""
    return [(way, *(case if isinstance(case, tuple) else (case,))) for case in cases or [()] for way in WAYS]


def require_8bit(bits):
    """Older releases fail unpatched too: transformers under ZeRO-3, and peft on this bitsandbytes."""
    if bits == 8:
        require("transformers>=4.57", "peft>=0.18")


def require_modules_to_save():
    if have("deepspeed>=0.17,<0.19"):
        pytest.skip("modules_to_save fails on this DeepSpeed unpatched too")


def require_peft_to_dequantize():
    if not torch.cuda.is_available():
        require("peft>=0.18")  # Older ones do it on CUDA.
