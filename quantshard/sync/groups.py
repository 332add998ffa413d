"""Which tensors must reach vLLM together.

vLLM fuses layers that take the same input, such as `q_proj`, `k_proj` and `v_proj`, and has one module for all of a
layer's experts. If an update has only some of such a module's tensors, it fills the others with zeros.
"""

import re
from collections.abc import Collection, Iterable

_EXPERTS = re.compile(r".*\.(experts|moe)(?=\.)")
_NEVER_FUSED = {"o_proj", "out_proj", "down_proj", "dense", "c_proj", "wo", "w2", "fc2", "lm_head", "embed_tokens"}


def group_of(key: str) -> str:
    """A name that is equal for all tensors which vLLM may keep in one module. An unknown layer joins its siblings."""
    if experts := _EXPERTS.match(key):
        return experts[0]
    layer = key.partition(".weight.")[0] if ".weight." in key else key.rpartition(".")[0]  # As in `weight.absmax`.
    parent, _, name = layer.rpartition(".")
    return layer if name in _NEVER_FUSED else f"{parent}.*"


def with_groups(changed: Iterable[str], keys: Collection[str]) -> list[str]:
    """The `keys` that are in a group with a changed one, a group after another."""
    groups: dict[str, list[str]] = {group_of(key): [] for key in sorted(changed)}
    for key in keys:
        groups.get(group_of(key), []).append(key)
    return [key for members in groups.values() for key in members]
