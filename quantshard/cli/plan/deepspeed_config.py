"""Reads a user's DeepSpeed config, and refuses what DeepSpeed or the load would refuse."""

import contextlib
from dataclasses import fields
from pathlib import Path
from typing import Any

from quantshard.cli import limits
from quantshard.cli.inputs.model_folder import read_json
from quantshard.cli.plan.setup import Setup, Zero3Config
from quantshard.engines.zero3.engine import refuse_lossy_options
from quantshard.errors import CommandError, UnsupportedSetupError, one_line
from quantshard.patching import requirements

_DEEPSPEED_DEFAULTS = Zero3Config(5 * 10**8, 5 * 10**7, 10**5)
_DEPRECATED = {"offload_param": "cpu_offload_param", "offload_optimizer": "cpu_offload"}
_LIMITS = {"train_micro_batch_size_per_gpu": limits.BATCH_SIZE, "zero_hpz_partition_size": limits.GPUS}


def read(path: Path) -> tuple[Zero3Config, int | None]:
    """The config's ZeRO-3 settings, and its batch size for each GPU if it names one."""
    config = read_json(path)
    zero = config.get("zero_optimization")
    if not isinstance(zero, dict) or zero.get("stage") != 3:  # transformers does not take "3" either.
        raise CommandError(f'{path} does not have "stage": 3 in "zero_optimization", and only that shards the weights')
    try:
        refuse_lossy_options(zero)
    except UnsupportedSetupError as error:
        raise CommandError(f"{path}: {error}") from error
    if zero.get("mics_shard_size") != -1 and _number(path, zero, "mics_shard_size", 0):
        raise CommandError(
            f"{path} has mics_shard_size, under which a load is not sharded. Use zero_hpz_partition_size."
        )
    if isinstance(parallel := config.get("tensor_parallel"), dict) and _number(path, parallel, "autotp_size", 0) > 1:
        raise CommandError(f"{path} has tensor_parallel, which cannot parallel quantized weights. Take it out.")
    settings: dict[str, Any] = {}
    for name in (field.name for field in fields(Zero3Config)):
        key = name if name in zero else name.removeprefix("stage3_")  # DeepSpeed takes both.
        if name.startswith("offload"):
            settings[name] = _offloads(path, zero, name)
        elif zero.get(name) != "auto":
            settings[name] = _number(path, zero, key, getattr(_DEEPSPEED_DEFAULTS, name))
    _validate_with_deepspeed(path, zero)
    return Zero3Config(**settings), _number(path, config, "train_micro_batch_size_per_gpu", 0) or None


def conflict(path: Path, setup: Setup) -> str | None:
    """Names a setting that Trainer would refuse after the load, because it differs from the printed command's."""
    job, dtype = setup.job, setup.quantization.dtype
    of_the_command = {
        "train_micro_batch_size_per_gpu": job.batch_size,
        "train_batch_size": job.batch_size * setup.cluster.gpus,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 1,
        "bf16.enabled": dtype == "bfloat16",
        "fp16.enabled": dtype == "float16",
        **{f"optimizer.params.{name}": None for name in ("lr", "betas", "eps", "weight_decay")},
        **{f"scheduler.params.{name}": None for name in ("warmup_max_lr", "warmup_num_steps", "total_num_steps")},
    }
    config = read_json(path)
    for key, allowed in of_the_command.items():
        value: Any = config
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if value not in (None, "auto", allowed):
            return f'the config has its own {key}. Set that to "auto", and give the value as an option'
    return None


def _offloads(path: Path, zero: dict[str, Any], name: str) -> bool:
    """Whether the section `name` of `zero_optimization`, or its deprecated flag, turns offloading on."""
    offload = zero.get(name) or {}
    if not isinstance(offload, dict) or offload.get("device", "none") not in ("none", "cpu", "nvme"):
        raise CommandError(f'{path}: {name} must be an object whose "device" is "none", "cpu" or "nvme"')
    return offload.get("device", "none") != "none" or zero.get(_DEPRECATED[name]) is True


def _number(path: Path, settings: dict[str, Any], name: str, default: int) -> int:
    """The setting `name`, checked to be in range, or `default` if it is absent or "auto"."""
    if settings.get(name) in (None, "auto"):
        return default
    limit = _LIMITS.get(name, 2**63)
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if 0 <= (value := float(settings[name])) <= limit:
            return int(value)
    raise CommandError(f'{path}: {name} must be a number from 0 to {limit:,} or "auto", not {settings[name]!r:.80}')


def _validate_with_deepspeed(path: Path, zero: dict[str, Any]) -> None:
    """Let DeepSpeed, if it is installed, refuse what it would in a job, such as a misspelt key."""
    if requirements.installed_versions()["deepspeed"]:
        from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

        try:
            DeepSpeedZeroConfig(**zero)
        except (ValueError, AssertionError) as error:
            raise CommandError(f"DeepSpeed refuses {path}: {one_line(error)}") from error
