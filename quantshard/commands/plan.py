"""`quantshard plan`."""

import contextlib
import dataclasses
import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from quantshard.commands import fail
from quantshard.planning import PlanError
from quantshard.planning.estimate import Cluster
from quantshard.planning.footprint import Quantization
from quantshard.planning.job import DEFAULTS, Job, Zero3, read_deepspeed


def _job(options: Namespace) -> Job | None:
    given = {name: value for name in DEFAULTS if (value := getattr(options, name)) is not None}
    if options.seq_len is None:
        for name in given:
            fail(f"--{name.replace('_', '-')} needs --seq-len")
        return None
    zero3, batch_size = Zero3(), None
    if path := options.deepspeed:
        if options.engine != "zero3":
            fail("--deepspeed needs --engine zero3")
        zero3, batch_size = read_deepspeed(Path(path))
    settings: dict[str, Any] = (
        DEFAULTS | {"lora_dtype": options.dtype} | ({"batch_size": batch_size} if batch_size else {}) | given
    )
    return Job(options.seq_len, **settings, zero3=zero3)


def main(options: Namespace) -> None:
    quantization = Quantization(*(getattr(options, field.name) for field in dataclasses.fields(Quantization)))
    cluster = Cluster(options.engine, options.gpus, options.gpus_per_node, options.gpu_memory)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            job = _job(options)
            from quantshard.planning import planner, report

            answers = planner.Planner(options.model, options.trust_remote_code, options.eetq)
            plan = report.build(answers, planner.Setup(quantization, cluster, job))
    except ModuleNotFoundError as error:
        fail(f"planning needs {error.name}, which is not installed")
    except PlanError as error:
        fail(str(error))
    print(json.dumps(plan, indent=2) if options.json else report.render(plan))
