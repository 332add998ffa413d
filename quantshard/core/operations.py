"""The table of operations: what each of torch's operators needs from a sharded tensor.

An operator's schema says whether it views or writes an argument. Only the exceptions are listed by name.
"""

import enum
import functools
from collections.abc import Mapping, Sequence

from torch._ops import OpOverload


class Kind(enum.Enum):
    DESCRIBE = "needs only shape, dtype and device: nothing travels"
    VIEW = "gives a sharded view of the same values: nothing travels"
    COPY = "casts or moves: a cast of the whole tensor casts the share, and anything else is a read"
    READ = "works on a copy that is gathered for this call and then dropped"
    WRITE = "makes the written arguments whole, until an engine takes them"


_BY_NAME = {
    **{f"aten::{kind}_like": Kind.DESCRIBE for kind in ("empty", "full", "ones", "rand", "randn", "zeros")},
    **{f"aten::new_{kind}": Kind.DESCRIBE for kind in ("empty", "empty_strided", "full", "ones", "zeros")},
    "aten::is_same_size": Kind.DESCRIBE,
    "aten::_to_copy": Kind.COPY,
}


def _may_write_any(operator: OpOverload) -> bool:
    """Collectives write without saying so, and `set_` lets later writes reach its source."""
    return bool(operator.namespace == "c10d" or operator._schema.name == "aten::set_")


@functools.cache
def kind_of(operator: OpOverload) -> Kind:
    if operator._schema.is_mutable or _may_write_any(operator):
        return Kind.WRITE
    return _BY_NAME.get(operator._schema.name, Kind.VIEW if operator.is_view else Kind.READ)


def written_by(operator: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    formals = operator._schema.arguments
    given = {**dict(zip((formal.name for formal in formals), args, strict=False)), **kwargs}
    written = (formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write)
    return list(given.values() if _may_write_any(operator) else map(given.get, written))
