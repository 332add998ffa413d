"""The interface of a sharding engine. How it takes over a load's shards is left to the patch that sees it start."""

from collections.abc import Sequence
from typing import Protocol

from torch import nn

from quantshard.distributed import Placement, ShardedParameter, ShardGroup
from quantshard.formats import Format


class Engine(Protocol):
    """What a load needs to know of the engine that will take its shards."""

    name: str

    def is_configured(self) -> bool:
        """Whether this process is set up to load models for this engine."""

    def unsupported_reason(self, quant_format: Format, device_map: object) -> str | None:
        """Why this load cannot be sharded and what the user should change, or None if it can be.

        With a reason, the load falls back to transformers' own. If that would fail too, this raises
        `UnsupportedSetupError`. It does not communicate with other ranks.
        """

    def open_group(self) -> ShardGroup:
        """The group of ranks over which the model will be sharded. All ranks call this."""

    def placement(self, group: ShardGroup, module: nn.Module, name: str) -> Placement:
        """How a load shards the parameter `name` of `module`. By default, as the engine itself would over `group`."""
        return Placement(group)

    def announce(self, parameters: Sequence[ShardedParameter], group: ShardGroup) -> None:
        """Mark newly loaded parameters, so that code which looks for this engine's attributes finds them."""
        return None
