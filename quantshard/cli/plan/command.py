"""The entry point of `quantshard plan`."""

import contextlib
import dataclasses
import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from quantshard.cli import fail
from quantshard.cli.plan.setup import DEFAULTS, Cluster, Job, Quantization, Setup, Zero3Config
from quantshard.errors import CommandError, UnsupportedSetupError


def _plan(options: Namespace) -> dict[str, Any]:
    """The plan for the command's options. Its imports need torch, so they wait until `main` can report one missing."""
    from quantshard.cli.plan import deepspeed_config, report
    from quantshard.cli.plan.planner import Planner

    zero3, batch_size = Zero3Config(), None
    if path := options.deepspeed:
        if options.engine != "zero3":
            fail("--deepspeed needs --engine zero3")
        zero3, batch_size = deepspeed_config.read(Path(path))
    planner = Planner(options.model, options.revision, options.trust_remote_code, options.eetq)
    defaults: dict[str, Any] = (
        DEFAULTS | {"seq_len": planner.default_seq_len} | ({"batch_size": batch_size} if batch_size else {})
    )
    given = {name: value for name in defaults if (value := getattr(options, name)) is not None}
    quantization = Quantization(*(getattr(options, field.name) for field in dataclasses.fields(Quantization)))
    cluster = Cluster(options.engine, options.gpus, options.gpus_per_node, options.gpu_memory)
    setup = Setup(quantization, cluster, Job(**defaults | given, zero3=zero3))
    return report.build(planner, setup, needs_step=bool(given))


def main(options: Namespace) -> None:
    """Print the plan. Whatever the libraries print goes to stderr, so that stdout can be parsed as JSON."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            from quantshard.cli.plan import report

            plan = _plan(options)
    except ModuleNotFoundError as error:
        fail(f"planning needs {error.name}, which is not installed")
    except (CommandError, UnsupportedSetupError, OSError) as error:
        fail(str(error))
    print(json.dumps(plan, indent=2) if options.json else report.render(plan))
