"""The entry point of `quantshard plan`."""

import contextlib
import json
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantshard.cli import fail
from quantshard.cli.plan import engine_config
from quantshard.cli.plan.setup import DEFAULTS, Cluster, Job, Quantization, Setup, Zero3Config
from quantshard.errors import CommandError, UnsupportedSetupError


def _check(options: Namespace) -> None:
    """Refuse options that contradict each other, before anything slow."""
    if options.deepspeed and options.engine != "zero3":
        fail("--deepspeed needs --engine zero3")
    if options.write_config is not None:
        if options.deepspeed:
            fail("--deepspeed already names the config, so leave out --write-config")
        if options.engine == "fsdp1":
            fail("--write-config needs --engine zero3 or fsdp2")
        engine_config.needs_writing(Path(options.write_config), options.engine)
    elif options.dataset and not options.deepspeed:
        fail("--dataset is for the command, which needs --write-config or --deepspeed")


def _plan(options: Namespace) -> dict[str, Any]:
    """The plan for the command's options. Its imports need torch, so they wait until `main` can report one missing."""
    from quantshard.cli.plan import deepspeed_config, launch, report
    from quantshard.cli.plan.planner import Planner

    zero3, batch_size = deepspeed_config.read(Path(options.deepspeed)) if options.deepspeed else (Zero3Config(), None)
    planner = Planner(options.model, options.revision, options.trust_remote_code, options.eetq)
    storage = options.storage or "uint8"
    quantization = Quantization(options.bits, options.double_quant, storage, options.dtype, options.quantize_experts)
    model = planner.quantized(quantization)
    defaults: dict[str, Any] = {**DEFAULTS, "seq_len": planner.default_seq_len}
    defaults.update(lora_dtype=launch.adapter_dtype(model), batch_size=batch_size or DEFAULTS["batch_size"])
    given = {name: value for name in defaults if (value := getattr(options, name)) is not None}
    cluster = Cluster(options.engine, options.gpus, options.gpus_per_node, options.gpu_memory)
    setup = Setup(quantization, cluster, Job(**defaults | given, zero3=zero3))
    if not options.loss and planner.takes_chunked_loss(setup):
        setup = replace(setup, job=replace(setup.job, loss="chunked"))
    stock = setup
    if options.engine != "zero3" and not options.storage:  # Unpatched FSDP cannot shard uint8.
        stock = replace(setup, quantization=replace(quantization, storage=options.dtype))
    plan = report.build(planner, setup, stock, needs_step=bool(given or options.write_config))
    if config := options.write_config or options.deepspeed:
        request = launch.Request(config, options.dataset or "DATASET", options.revision, options.trust_remote_code)
        conflict = deepspeed_config.conflict(Path(options.deepspeed), setup) if options.deepspeed else None
        plan["launch"] = report.launch_entry(planner, setup, request, conflict)
    if options.write_config:
        engine_config.write(Path(options.write_config), options.engine)
    return plan


def main(options: Namespace) -> None:
    """Print the plan. Whatever the libraries print goes to stderr, so that stdout can be parsed as JSON."""
    try:
        _check(options)
        with contextlib.redirect_stdout(sys.stderr):
            from quantshard.cli.plan import report

            plan = _plan(options)
    except ModuleNotFoundError as error:
        fail(f"planning needs {error.name}, which is not installed")
    except (CommandError, UnsupportedSetupError, OSError) as error:
        fail(str(error))
    print(json.dumps(plan, indent=2) if options.json else report.render(plan))
