"""The interface of a sharding engine. How it takes over a load's shards is left to the patch that sees it start."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn

from quantshard.distributed import Placement, ShardedParameter, ShardGroup
from quantshard.formats import Format


class Engine(Protocol):
    """What loading and saving need to know of ZeRO-3, FSDP1 or FSDP2."""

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

    def has_sharded(self, model: nn.Module) -> bool:
        """Whether the engine has taken over any parameter of this model."""
        return any(map(self.holds, model.parameters()))

    def holds(self, tensor: object) -> bool:
        """Whether this tensor is sharded in the engine's own way, so that reading its values needs `gather`."""
        return False

    def gather(self, tensor: Tensor) -> Tensor:
        """All-gather the values of a tensor that the engine `holds`, which stays sharded. All ranks call this."""
        return tensor
