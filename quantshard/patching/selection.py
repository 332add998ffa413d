"""Which patches were asked for, and how that travels to child processes. Every process of `run` may import this."""

from collections.abc import Iterable
from typing import NamedTuple


class Selection(NamedTuple):
    only: tuple[str, ...] | None = None
    skip: tuple[str, ...] = ()
    quantize_experts: bool = False
    strict: bool = False

    def within(self, outer: "Selection") -> "Selection":
        """For a `run` inside another, which keeps what the outer one asked for."""
        flags = self.quantize_experts or outer.quantize_experts, self.strict or outer.strict
        return Selection(self.only or outer.only, (*outer.skip, *self.skip), *flags)

    def encode(self) -> str:
        """In characters that a launcher can put into a remote shell command unquoted."""
        flags = [name for name in ("quantize_experts", "strict") if getattr(self, name)]
        ids = [f"{name}={each}" for name in ("only", "skip") for each in getattr(self, name) or ()]
        return ",".join(["on", *flags, *ids])

    @classmethod
    def decode(cls, text: str) -> "Selection":
        words = [word.partition("=") for word in text.split(",")]
        only, skip = (tuple(value for key, _, value in words if key == name) for name in ("only", "skip"))
        keys = {key for key, _, _ in words}
        return cls(only or None, skip, "quantize_experts" in keys, "strict" in keys)


def as_ids(ids: Iterable[str]) -> tuple[str, ...]:
    return (ids,) if isinstance(ids, str) else tuple(ids)
