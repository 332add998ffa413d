"""The `quantshard` command: parses the arguments, and imports only the subcommand that runs."""

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from quantshard import __version__
from quantshard.cli import limits
from quantshard.cli.plan import DEFAULT_SEQ_LEN, ENGINES

_DTYPES = ("float16", "bfloat16", "float32")
_ENDED_BY_SIGPIPE = 141
"""The status that a shell reports for such a command."""
_ONTO = "original, nf4[+double][+experts], fp4[+double][+experts], int8 or eetq[+experts]"


def fail(message: str) -> NoReturn:
    """Exit with status 1 and one line on stderr."""
    raise SystemExit(f"quantshard: {message}")


class _Parser(argparse.ArgumentParser):
    """A parser with a fixed help width, whose errors are one line."""

    def __init__(self, **options: Any) -> None:
        # Asking for the terminal's width would add a tenth to the start-up time of `run`.
        super().__init__(formatter_class=lambda prog: argparse.HelpFormatter(prog, width=100), **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _number(
    convert: Callable[[str], float], is_valid: Callable[[float], bool], expected: str
) -> Callable[[str], float]:
    """An argparse `type` that accepts only valid numbers, and otherwise says what was `expected`."""

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if is_valid(value := convert(text)):
                return value
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return parse


def _count(limit: int) -> Callable[[str], float]:
    return _number(int, lambda value: 1 <= value <= limit, f"a whole number of 1 or more, up to {limit:,}")


_fraction = _number(float, lambda value: 0 <= value < 1, "a fraction such as 0.05")
_gibibytes = _number(
    lambda text: float(text.lower().removesuffix("gib").removesuffix("gb")),
    lambda value: 0 < value <= limits.GIBIBYTES,
    f"a size in GiB such as 80, up to {limits.GIBIBYTES:,}",
)


def _base_values(text: str) -> str:
    name, *extras = text.lower().split("+")
    allowed = {"original": "", "int8": "", "eetq": "experts", "nf4": "double experts", "fp4": "double experts"}
    if name not in allowed or not set(extras) <= set(allowed[name].split()):
        raise argparse.ArgumentTypeError(f"expected {_ONTO}, not {text!r}")
    return text.lower()


def parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="quantshard", description="Shard QLoRA models under ZeRO-3 and FSDP.")
    parser.add_argument("--version", action="version", version=f"quantshard {__version__}")
    # The deepspeed launcher puts --local_rank before all other arguments.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True)

    status = commands.add_parser("status", help="show library versions, and what apply_patches() would do")
    status.add_argument("--json", action="store_true")

    run = commands.add_parser("run", help="run a command, and patch every Python process that it starts")
    run.add_argument("--only", action="append", metavar="ID", help="apply just this patch; repeatable")
    run.add_argument("--skip", action="append", metavar="ID", default=[], help="leave this patch out; repeatable")
    run.add_argument("--quantize-experts", action="store_true", help="also quantize the fused experts of MoE models")
    run.add_argument("--strict", action="store_true", help="fail wherever a quantized model would be loaded whole")
    run.add_argument("-m", dest="is_module", action="store_true", help="COMMAND is a Python module")
    run.add_argument("name", metavar="COMMAND", help="a Python script, a console script or a launcher")
    run.add_argument("arguments", metavar="ARGUMENT", nargs="*", default=[], help="passed on unchanged")

    plan = commands.add_parser("plan", help="estimate the memory of a load and of a step, from a model's config")
    plan.add_argument("model", help="a hub name, or a folder with a config.json")
    plan.add_argument("--revision", help="a branch, tag or commit, for a hub name")
    plan.add_argument("--gpus", type=_count(limits.GPUS), required=True)
    plan.add_argument("--engine", choices=ENGINES, default="zero3")
    plan.add_argument("--gpus-per-node", type=_count(limits.GPUS), default=8)
    plan.add_argument("--gpu-memory", type=_gibibytes, default=80.0, metavar="GIB")
    plan.add_argument("--bits", type=int, choices=[4, 8], default=4)
    plan.add_argument("--eetq", action="store_true", help="quantize with EetqConfig, not bitsandbytes")
    plan.add_argument("--double-quant", action="store_true")
    plan.add_argument("--storage", choices=["uint8", "float16", "bfloat16", "float32"], help="(default: uint8)")
    plan.add_argument("--dtype", choices=_DTYPES, default="bfloat16")
    plan.add_argument("--quantize-experts", action="store_true")
    plan.add_argument("--trust-remote-code", action="store_true")
    plan.add_argument("--json", action="store_true")
    step = plan.add_argument_group("a training step")
    step.add_argument("--seq-len", type=_count(limits.SEQ_LEN), metavar="N", help=f"(default: {DEFAULT_SEQ_LEN})")
    step.add_argument("--batch-size", type=_count(limits.BATCH_SIZE), metavar="N", help="for each GPU (default: 1)")
    step.add_argument("--lora-rank", type=_count(limits.LORA_RANK), metavar="N", help="(default: 16)")
    step.add_argument("--lora-targets", metavar="NAMES", help="all-linear (default), attention, or q_proj,v_proj,...")
    step.add_argument("--lora-dropout", type=_fraction, metavar="P", help="(default: 0)")
    step.add_argument("--lora-dtype", choices=_DTYPES, help="of the adapter's shards under FSDP (default: TRL's)")
    step.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, help="of gradients (default: on)")
    step.add_argument("--gather-experts", action="store_true", default=None, help="as with --skip expert_parallel")
    step.add_argument("--loss", choices=["chunked", "full"], help="TRL's (default), or the model's own on all logits")
    step.add_argument("--activation-offloading", action="store_true", default=None, help="to the host, as in TRL")
    step.add_argument(
        "--sequence-parallel", type=_count(limits.GPUS), metavar="N", help="GPUs that share each text (default: 1)"
    )
    step.add_argument("--deepspeed", metavar="FILE", help="your ZeRO-3 config")
    launch = plan.add_argument_group("launching the job")
    launch.add_argument("--write-config", metavar="FILE", help="write the engine's config, and print the command")
    launch.add_argument("--dataset", metavar="NAME", help="a hub name or a folder, for that command")

    merge = commands.add_parser("merge", help="merge a LoRA adapter into its base, without loading either")
    merge.add_argument("base", metavar="BASE", help="a folder or a hub name, as in training")
    merge.add_argument("adapter", metavar="ADAPTER", help="a folder or a hub name")
    merge.add_argument("out", metavar="OUT", help="a new or empty folder")
    merge.add_argument("--revision", help="a branch, tag or commit of BASE (default: what the adapter records)")
    merge.add_argument("--format", choices=["16bit", "same", "fp8"], default="16bit", help="of the result")
    merge.add_argument(
        "--onto",
        type=_base_values,
        metavar="VALUES",
        help=f"{_ONTO} (default: those of training, as the adapter records them)",
    )
    merge.add_argument("--rounding", choices=["stochastic", "nearest"], default="stochastic")
    merge.add_argument("--allow-other-base", action="store_true", help="than the one that the adapter records")
    merge.add_argument("--dtype", choices=_DTYPES, help="of unquantized tensors (default: the base's)")
    merge.add_argument("--shard-size", type=_gibibytes, default=4.5, metavar="GIB")
    merge.add_argument("--trust-remote-code", action="store_true")
    return parser


def _command_start(arguments: Sequence[str]) -> int:
    """The index of COMMAND in `run ... COMMAND ...`, or the number of arguments for another subcommand.

    argparse must not see what follows COMMAND, since it would mistake those options for ours.
    """
    options_with_values = "--local_rank", "--local-rank", "--only", "--skip"
    positionals = [
        at
        for at, (before, word) in enumerate(zip(["", *arguments], arguments, strict=False))
        if not word.startswith("-")
        and not (len(before) > 2 and any(each.startswith(before) for each in options_with_values))
    ]
    return positionals[1] if len(positionals) > 1 and arguments[positionals[0]] == "run" else len(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    end = _command_start(arguments) + 1
    options = parser().parse_args(arguments[:end])
    options.arguments = list(arguments[end:])
    module = f"{options.command}.command" if options.command in ("plan", "merge") else options.command
    try:
        importlib.import_module(f"{__name__}.{module}").main(options)
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:  # The reader has left, as `head` does. Python would flush once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _ENDED_BY_SIGPIPE
    return 0
