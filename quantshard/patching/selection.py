"""The patches that the user asked for, and their encoding for child processes. It must stay cheap to import."""

from collections.abc import Iterable
from typing import NamedTuple


class Selection(NamedTuple):
    """The arguments of `apply_patches`, or the same flags of `quantshard run`."""

    only: tuple[str, ...] | None = None
    skip: tuple[str, ...] = ()
    quantize_experts: bool = False
    strict: bool = False

    def within(self, outer: "Selection") -> "Selection":
        """Combines this selection with that of an enclosing `quantshard run`."""
        flags = self.quantize_experts or outer.quantize_experts, self.strict or outer.strict
        return Selection(self.only or outer.only, (*outer.skip, *self.skip), *flags)

    def encode(self) -> str:
        """The selection as a string that a launcher can put into a remote shell command without quotes."""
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
    """Accepts one patch id or several."""
    return (ids,) if isinstance(ids, str) else tuple(ids)
