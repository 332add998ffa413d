"""What a sharding engine provides. How it takes over shares is between it and the patch that sees it start."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn

from quantshard.core.format import Format
from quantshard.core.parameter import Sharded
from quantshard.core.share import ShardGroup


class Engine(Protocol):
    name: str

    def is_configured(self) -> bool:
        """Whether the process is set up to load a model for this engine."""

    def objection(self, weights: Format, device_map: object) -> str | None:
        """Why this load cannot keep shares, and what to change. It may raise, and involves no other rank."""

    def open_group(self) -> ShardGroup:
        """The ranks among which it will divide the model. All ranks call this."""

    def announce(self, parameters: Sequence[Sharded], group: ShardGroup) -> None:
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
