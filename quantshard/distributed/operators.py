"""Classifies torch's operators by what they need from a sharded tensor.

An operator's schema says whether it views or writes an argument. Only the exceptions are listed by name.
"""

import enum
import functools
from collections.abc import Mapping, Sequence

from torch._ops import OpOverload


class Kind(enum.Enum):
    DESCRIBE = "needs only shape, dtype and device, so it does not communicate"
    VIEW = "gives a sharded view of the same values, so it does not communicate"
    COPY = "casts or moves: a cast of the full tensor casts the shard, and anything else is a read"
    READ = "works on a copy that is gathered for this call and then dropped"
    WRITE = "all-gathers the written arguments, which stay unsharded until an engine takes them"


_BY_NAME = {
    **{f"aten::{kind}_like": Kind.DESCRIBE for kind in ("empty", "full", "ones", "rand", "randn", "zeros")},
    **{f"aten::new_{kind}": Kind.DESCRIBE for kind in ("empty", "empty_strided", "full", "ones", "zeros")},
    "aten::is_same_size": Kind.DESCRIBE,
    "aten::_to_copy": Kind.COPY,
}


@functools.cache
def _written_arguments(operator: OpOverload) -> list[str]:
    formals = operator._schema.arguments
    if operator.namespace == "c10d":  # A collective writes its first argument without saying so.
        return [formals[0].name]
    shares_memory = operator._schema.name == "aten::set_"  # Later writes reach its source.
    return [formal.name for formal in formals if shares_memory or (formal.alias_info and formal.alias_info.is_write)]


def kind_of(operator: OpOverload) -> Kind:
    usual = Kind.WRITE if _written_arguments(operator) else Kind.VIEW if operator.is_view else Kind.READ
    return _BY_NAME.get(operator._schema.name, usual)


def written_by(operator: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """The arguments of this call that the operator writes to."""
    given = {**dict(zip((formal.name for formal in operator._schema.arguments), args, strict=False)), **kwargs}
    return [given.get(name) for name in _written_arguments(operator)]
