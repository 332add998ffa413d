"""Reports a quantized model that cannot be sharded, with a warning or, in strict mode, an error."""

import os
import sys

from quantshard import log
from quantshard.errors import UnsupportedSetupError
from quantshard.patching import patcher

ENGINE_PATCHES = {
    "ZeRO-3": ("zero3_partition_on_load",),
    "FSDP1": ("fsdp1_packed_weights", "fsdp_shard_on_load"),
    "FSDP2": ("fsdp2_packed_weights", "fsdp_shard_on_load"),
}
"""The patches that a sharded load needs, by engine."""

is_strict = False


def obstacle(engine: str) -> str | None:
    """Why a load for `engine` cannot be sharded, or None if it can. "FSDP" means either version of FSDP."""
    causes = [
        next((patcher.left_out[patch] for patch in patches if patch in patcher.left_out), None)
        for name, patches in ENGINE_PATCHES.items()
        if name.startswith(engine)
    ]
    return f"{causes[0]} `quantshard status` says what to upgrade." if all(causes) else None


def rank_and_world_size() -> tuple[int, int]:
    """This process's rank and the world size, from the environment if there is no process group yet."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


def has_peers() -> bool:
    """Whether the job has more than one rank."""
    return rank_and_world_size()[1] > 1


def report(why: str, first_rank: int = 0) -> None:
    """Reports that a model is loaded unsharded. Only `first_rank` warns, but in strict mode every rank raises."""
    if is_strict or rank_and_world_size()[0] == first_rank:
        warn_or_refuse(
            f"this model is loaded whole, not sharded: {why} "
            "If it should be whole, load it inside `with quantshard.disabled():`."
        )


def warn_or_refuse(message: str) -> None:
    """Warns once, or raises in strict mode."""
    if is_strict:
        raise UnsupportedSetupError(f"strict mode: {message}")
    log.warn_once(message)
