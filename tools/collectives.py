"""Counts a rank's collectives, for the tests and benchmarks."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Collectives(TorchDispatchMode):
    """Inside the block, `gathers` gets the size of each all-gather's result, and `count` counts all collectives."""

    def __init__(self) -> None:
        super().__init__()
        self.gathers, self.count = list[int](), 0

    def __torch_dispatch__(self, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if operator.namespace == "c10d":
            self.count += 1
            if "allgather" in operator.name():
                self.gathers.append(sum(tensor.nbytes for tensor in tree_leaves(args[0])))
        return operator(*args, **(kwargs or {}))
