"""`Update`: tensors for vLLM, which are announced first and computed one by one."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from quantshard.cli.merge.outputs import Entry


class Update(NamedTuple):
    entries: Mapping[str, Entry]
    tensors: Iterator[tuple[str, Tensor]]
    """In the order of `entries`."""
