"""The `quantshard` command."""

import argparse
import contextlib
import dataclasses
import json
import os
import runpy
import sys
from collections.abc import Sequence
from typing import NoReturn

from quantshard import api, releases
from quantshard.planning import report
from quantshard.planning.estimate import ENGINES, Cluster
from quantshard.planning.footprint import PlanError, Quantization, measure


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _gibibytes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (value := float(text.lower().removesuffix("gib").removesuffix("gb"))) < float("inf"):
            return value
    raise argparse.ArgumentTypeError(f"expected a size in GiB such as 80, not {text!r}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="quantshard", description="Shard QLoRA models under ZeRO-3 and FSDP.")
    # The deepspeed launcher puts --local_rank before all other arguments.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True)

    status = commands.add_parser("status", help="show library versions, and what apply_patches() would do")
    status.add_argument("--json", action="store_true")
    status.set_defaults(handler=_status)

    run = commands.add_parser("run", help="run a script with the patches applied")
    run.add_argument("--only", action="append", metavar="ID", help="apply just this patch; repeatable")
    run.add_argument("--skip", action="append", metavar="ID", default=[], help="leave this patch out; repeatable")
    run.add_argument("--quantize-experts", action="store_true")
    run.add_argument("script")
    run.add_argument("arguments", nargs=argparse.REMAINDER)
    run.set_defaults(handler=_run)

    plan = commands.add_parser("plan", help="estimate the memory that a model's weights need, from its config")
    plan.add_argument("model", help="a hub name, or a folder with a config.json")
    plan.add_argument("--gpus", type=_count, required=True)
    plan.add_argument("--engine", choices=ENGINES, default="zero3")
    plan.add_argument("--gpus-per-node", type=_count, default=8)
    plan.add_argument("--gpu-memory", type=_gibibytes, default=80.0, metavar="GIB")
    plan.add_argument("--bits", type=int, choices=[4, 8], default=4)
    plan.add_argument("--double-quant", action="store_true")
    plan.add_argument("--storage", choices=["uint8", "float16", "bfloat16", "float32"], default="bfloat16")
    plan.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="bfloat16")
    plan.add_argument("--quantize-experts", action="store_true")
    plan.add_argument("--trust-remote-code", action="store_true")
    plan.add_argument("--json", action="store_true")
    plan.set_defaults(handler=_plan)
    return parser


def _status(options: argparse.Namespace) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed prints while it is imported.
        patches = list(api.apply_patches().values())
    versions = releases.installed_versions()
    if options.json:
        print(json.dumps({"versions": versions, "patches": list(map(dataclasses.asdict, patches))}, indent=2))
        return
    print(", ".join(f"{name} {version or 'not installed'}" for name, version in versions.items()), end="\n\n")
    for patch in patches:
        print(f"{patch.id:<28}{patch.state:<14}{patch.reason}")


def _run(options: argparse.Namespace) -> None:
    if not os.path.exists(options.script):
        _fail(f"no such script: {options.script}")
    local_rank = [] if options.local_rank is None else [f"--local_rank={options.local_rank}"]
    sys.argv = [options.script, *local_rank, *options.arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(options.script))
    try:
        api.apply_patches(options.only, options.skip, quantize_experts=options.quantize_experts)
    except (ValueError, api.IncompatiblePatchError) as error:
        _fail(str(error))
    runpy.run_path(options.script, run_name="__main__")


def _plan(options: argparse.Namespace) -> None:
    quantization = Quantization(*(getattr(options, field.name) for field in dataclasses.fields(Quantization)))
    cluster = Cluster(options.engine, options.gpus, options.gpus_per_node, options.gpu_memory)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            model = measure(options.model, quantization, options.trust_remote_code)
        plan = report.build(options.model, model, cluster)
    except PlanError as error:
        _fail(str(error))
    print(json.dumps(plan, indent=2) if options.json else report.render(plan))


def _fail(message: str) -> NoReturn:
    raise SystemExit(f"quantshard: {message}")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    options.handler(options)
    return 0
