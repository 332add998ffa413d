"""The `trl sft` command that runs a planned job."""

import math
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from quantshard.cli.plan.footprint import Footprint
from quantshard.cli.plan.planner import Planner
from quantshard.cli.plan.setup import Setup

_LONG = 8192
"""Above this length the mask of a padded text takes much memory, since it grows with the square of the length."""
_USUAL_PADDING = 128
_WIDTH = 100


class Request(NamedTuple):
    """What the command needs and the plan does not. `config` is the path of the engine's config."""

    config: str
    dataset: str
    revision: str | None
    trust_remote_code: bool


def adapter_dtype(model: Footprint) -> str:
    """The adapter's dtype in `trl sft`, which casts peft's float32 only for bitsandbytes in bfloat16."""
    return "bfloat16" if model.quantization.dtype == "bfloat16" and not model.format_name else "float32"


def obstacle(planner: Planner, setup: Setup) -> str | None:
    """Why TRL's command line cannot express the job, or None if it can."""
    model, job, cluster = planner.footprint(setup), setup.job, setup.cluster
    adapted, dtype = planner.model_for(setup.quantization, job), adapter_dtype(model)
    obstacles = {
        "it trains only causal language models whose decoder is their base_model": not model.is_causal_lm,
        "it cannot train an adapter on the head": not planner.takes_chunked_loss(setup),
        "it always uses the chunked loss": job.loss != "chunked",
        "it quantizes only with bitsandbytes": model.format_name and not model.is_prequantized,
        f"it keeps this adapter in {dtype}": cluster.engine != "zero3" and job.lora_dtype != dtype,
        "it cannot adapt experts alone, so add a linear layer to --lora-targets": not adapted.target_modules,
        "--gpus is not a multiple of --gpus-per-node": cluster.gpus > cluster.gpus_per_node
        and cluster.gpus % cluster.gpus_per_node,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def environment(setup: Setup) -> dict[str, str]:
    """The variables that turn on sequence parallelism, for which TRL has no option."""
    size, groups = setup.job.sequence_parallel, setup.cluster.gpus // setup.job.sequence_parallel
    if size == 1:
        return {}
    settings: dict[str, Any] = {"CP_SIZE": size, "DP_SHARD_SIZE": groups}
    if setup.cluster.engine == "zero3":
        settings = {"SP_SIZE": size, "DP_REPLICATE_SIZE": groups, "SP_ATTN_IMPLEMENTATION": "sdpa"}
    variables = {f"PARALLELISM_CONFIG_{name}": str(value) for name, value in settings.items()}
    return {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", **variables}


def words(planner: Planner, setup: Setup, request: Request) -> list[list[str]]:
    """The command's words, in groups that belong on one line."""
    model = planner.footprint(setup)
    start = ["quantshard", "run", "--strict"]
    start += ["--quantize-experts"] * (setup.quantization.quantize_experts and not model.is_prequantized)
    start += ["--skip", "expert_parallel"] * setup.job.gather_experts
    options = (
        *_ranks(setup),
        ("deepspeed", request.config) if setup.cluster.engine == "zero3" else ("fsdp_config", request.config),
        *[("fsdp",)] * (setup.cluster.engine != "zero3"),
        *_model(planner.name, model, request),
        *_adapter(planner, setup),
        *_step(setup),
        ("dataset_name", request.dataset),
        ("output_dir", "out"),
    )
    return [[*start, "trl", "sft"], *(_option(*each) for each in options)]


def text(variables: dict[str, str], groups: list[list[str]]) -> str:
    """The command for a POSIX shell, on lines that continue."""
    (start, *options), lines = map(shlex.join, groups), list[str]()
    for part in (*(f"{name}={shlex.quote(value)}" for name, value in variables.items()), start, *options):
        if lines and part is not start and len(lines[-1]) + len(part) < _WIDTH:
            lines[-1] += f" {part}"
        else:
            lines.append(part)
    return " \\\n    ".join(lines)


def _option(name: str, *values: object) -> list[str]:
    """An option's words. A value that starts with a dash is joined to it, or it would be read as an option."""
    texts = list(map(str, values))
    return [f"--{name}={texts[0]}"] if len(texts) == 1 and texts[0].startswith("-") else [f"--{name}", *texts]


def _ranks(setup: Setup) -> Iterator[tuple[Any, ...]]:
    gpus, per_node = setup.cluster.gpus, setup.cluster.gpus_per_node
    yield "nproc_per_node", min(gpus, per_node)
    if gpus > per_node:
        yield from [("nnodes", gpus // per_node), ("rdzv_backend", "c10d"), ("rdzv_endpoint", "FIRST_NODE:29500")]


def _model(name: str, model: Footprint, request: Request) -> Iterator[tuple[Any, ...]]:
    settings = model.quantization
    yield "model_name_or_path", name
    if request.revision:
        yield "model_revision", request.revision
    if request.trust_remote_code:
        yield ("trust_remote_code",)
    yield "dtype", settings.dtype
    yield "bf16", str(settings.dtype == "bfloat16").lower()
    if settings.dtype == "float16":
        yield "fp16", "true"
    if not model.is_prequantized:
        yield (f"load_in_{settings.bits}bit",)
        if settings.bits == 4:
            yield "bnb_4bit_quant_storage", settings.storage
        if settings.bits == 4 and settings.double_quant:
            yield ("use_bnb_nested_quant",)


def _adapter(planner: Planner, setup: Setup) -> Iterator[tuple[Any, ...]]:
    job, adapted = setup.job, planner.model_for(setup.quantization, setup.job)
    yield from [("use_peft",), ("lora_r", job.lora_rank), ("lora_alpha", 2 * job.lora_rank)]  # As in TRL's defaults.
    yield "lora_dropout", job.lora_dropout
    yield "lora_target_modules", *adapted.target_modules
    if adapted.target_parameters:
        yield "lora_target_parameters", *adapted.target_parameters


def _step(setup: Setup) -> Iterator[tuple[Any, ...]]:
    job = setup.job
    yield from [("max_length", job.seq_len), ("per_device_train_batch_size", job.batch_size)]
    if job.sequence_parallel > 1:  # Context parallelism gives each rank two equal parts of a text.
        yield "pad_to_multiple_of", math.lcm(2 * job.sequence_parallel, math.gcd(job.seq_len, _USUAL_PADDING))
    elif job.seq_len > _LONG and job.batch_size == 1:
        yield "pad_to_multiple_of", 1
    if not job.checkpointing:
        yield "gradient_checkpointing", "false"
    if job.activation_offloading:
        yield ("activation_offloading",)
