"""What happens where a quantized model cannot be sharded: a warning, or in strict mode an error."""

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
"""Those without which a load is not sharded."""

is_strict = False


def obstacle(engine: str) -> str | None:
    """Why the patches cannot shard a load for `engine`. A bare "FSDP" stands for whichever version they can."""
    causes = [
        next((patcher.left_out[patch] for patch in patches if patch in patcher.left_out), None)
        for name, patches in ENGINE_PATCHES.items()
        if name.startswith(engine)
    ]
    return f"{causes[0]} `quantshard status` says what to upgrade." if all(causes) else None


def rank_and_world_size() -> tuple[int, int]:
    """Even before the process group exists."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


def has_peers() -> bool:
    return rank_and_world_size()[1] > 1


def report(why: str, first_rank: int = 0) -> None:
    """For a model that is loaded whole. The ranks that have it find that alike, so only their first says it."""
    if is_strict or rank_and_world_size()[0] == first_rank:
        warn_or_refuse(
            f"this model is loaded whole, not sharded: {why} "
            "If it should be whole, load it inside `with quantshard.disabled():`."
        )


def warn_or_refuse(message: str) -> None:
    if is_strict:
        raise UnsupportedSetupError(f"strict mode: {message}")
    log.warn_once(message)
