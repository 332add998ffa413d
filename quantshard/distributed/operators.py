"""Tells what one of torch's operators does with its arguments, from its schema."""

import functools
from collections.abc import Mapping, Sequence

from torch._ops import OpOverload

METADATA_ONLY = {
    *(f"aten::{kind}_like" for kind in ("empty", "full", "ones", "rand", "randn", "zeros")),
    *(f"aten::new_{kind}" for kind in ("empty", "empty_strided", "full", "ones", "zeros")),
    "aten::is_same_size",
}
"""The operators that read only a tensor's shape, dtype and device."""


@functools.cache
def _written_arguments(operator: OpOverload) -> list[str]:
    formals = operator._schema.arguments
    if operator.namespace == "c10d":  # A collective writes its first argument without saying so.
        return [formals[0].name]
    shares_memory = operator._schema.name == "aten::set_"  # Later writes reach its source.
    return [formal.name for formal in formals if shares_memory or (formal.alias_info and formal.alias_info.is_write)]


def written_by(operator: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """The arguments of this call that the operator writes to."""
    given = {**dict(zip((formal.name for formal in operator._schema.arguments), args, strict=False)), **kwargs}
    return [given.get(name) for name in _written_arguments(operator)]
