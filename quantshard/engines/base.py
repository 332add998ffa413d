"""What a sharding engine provides. How it takes over shares is between it and the patch that sees it start."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn

from quantshard.distributed import Placement, ShardedParameter, ShardGroup
from quantshard.formats import Format


class Engine(Protocol):
    name: str

    def is_configured(self) -> bool:
        """Whether the process is set up to load a model for this engine."""

    def unsupported_reason(self, weights: Format, device_map: object) -> str | None:
        """Why this load cannot keep shares, and what to change. It may raise, and involves no other rank."""

    def open_group(self) -> ShardGroup:
        """The ranks among which it will divide the model. All ranks call this."""

    def placement(self, group: ShardGroup, module: nn.Module, name: str) -> Placement:
        """How a load shards the parameter `name` of `module`. By default, as the engine itself would over `group`."""
        return Placement(group)

    def announce(self, parameters: Sequence[ShardedParameter], group: ShardGroup) -> None:
        """Called at the end of a load, so that code which looks for this engine's parameters finds them."""
        return None

    def has_sharded(self, model: nn.Module) -> bool:
        """Whether it has taken parameters of this model."""
        return any(map(self.holds, model.parameters()))

    def holds(self, tensor: object) -> bool:
        """Whether this is one of its tensors, with values that `gather` must fetch."""
        return False

    def gather(self, tensor: Tensor) -> Tensor:
        """The values of a tensor that it holds, which stays sharded. All ranks call this."""
        return tensor
