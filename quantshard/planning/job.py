"""What the user trains, and the settings of ZeRO-3 that decide its memory."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from quantshard.json_file import read_json
from quantshard.planning import PlanError

_REFUSED = ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "stage3_use_all_reduce_for_fetch_params")


@dataclass(frozen=True)
class Zero3:
    """Sizes are in elements, and None is Trainer's "auto". The defaults are those of transformers' guide."""

    reduce_bucket_size: int | None = None
    stage3_prefetch_bucket_size: int | None = None
    stage3_param_persistence_threshold: int | None = None
    stage3_max_live_parameters: int = 10**9
    stage3_max_reuse_distance: int = 10**9
    zero_hpz_partition_size: int = 1
    offload_param: bool = False
    offload_optimizer: bool = False


_DEEPSPEED_DEFAULTS = Zero3(5 * 10**8, 5 * 10**7, 10**5)


@dataclass(frozen=True)
class Job:
    seq_len: int
    batch_size: int
    lora_rank: int
    lora_targets: str
    lora_dropout: float
    lora_dtype: str
    checkpointing: bool
    deepspeed: str | None
    """The file that `zero3` comes from."""
    zero3: Zero3


DEFAULTS: dict[str, Any] = {
    "batch_size": 1,
    "lora_rank": 16,
    "lora_targets": "all-linear",
    "lora_dropout": 0.0,
    "lora_dtype": "bfloat16",
    "checkpointing": True,
    "deepspeed": None,
}


def read_deepspeed(path: Path) -> tuple[Zero3, int | None]:
    """With the batch size for each GPU, if it names one."""
    config = read_json(path)
    zero = config.get("zero_optimization")
    if not isinstance(zero, dict) or _number(path, zero, "stage", 0) != 3:
        raise PlanError(f'{path} does not have "stage": 3 in "zero_optimization", and only that shards the weights')
    for name in _REFUSED:
        if zero.get(name):
            raise PlanError(f"{path} has {name}, which treats packed weights as numbers. Turn it off.")
    if _number(path, zero, "mics_shard_size", -1) > 0:
        raise PlanError(f"{path} has mics_shard_size, under which a load is not sharded. Use zero_hpz_partition_size.")
    settings: dict[str, Any] = {}
    for name in (field.name for field in fields(Zero3)):
        if name.startswith("offload"):
            if not isinstance(place := zero.get(name) or {}, dict):
                raise PlanError(f'{path}: {name} must be an object, such as {{"device": "cpu"}}')
            settings[name] = place.get("device", "none") != "none"
        elif zero.get(name) != "auto":
            key = name if name in zero else name.removeprefix("stage3_")  # DeepSpeed takes both.
            settings[name] = _number(path, zero, key, getattr(_DEEPSPEED_DEFAULTS, name))
    return Zero3(**settings), _number(path, config, "train_micro_batch_size_per_gpu", 0) or None


def _number(path: Path, settings: dict[str, Any], name: str, default: int) -> int:
    try:
        return default if settings.get(name) in (None, "auto") else int(float(settings[name]))
    except (TypeError, ValueError, OverflowError):
        raise PlanError(f'{path}: {name} must be a number or "auto", not {settings[name]!r}') from None
