"""Reads a compressed-tensors config: each group's scheme for weights, in one spelling, and the group of a layer."""

import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any

from quantshard.errors import UnsupportedSetupError
from quantshard.formats.base import Settings, Site

Scheme = dict[str, Any]
"""A group's settings for weights, with their defaults, and the group's `targets` and `format`."""

_FP8 = {"num_bits": 8, "type": "float"}
_MX = {"type": "float", "group_size": 32, "scale_dtype": "torch.uint8"}
_PRESETS: dict[str, dict[str, Any] | None] = {
    "UNQUANTIZED": None,
    "W8A8|INT8": {"num_bits": 8, "strategy": "channel"},
    "W4A16_ASYM": {"num_bits": 4, "group_size": 128, "symmetric": False},
    **{rf"W{bits}A(4|8|16|FP8)": {"num_bits": bits, "group_size": 128} for bits in range(2, 9)},
    "FP8": _FP8,
    "FP8_DYNAMIC": {**_FP8, "strategy": "channel"},
    "FP8_BLOCK": {**_FP8, "strategy": "block", "block_structure": [128, 128]},
    "NVFP4(A16)?": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
    **{rf"MXFP{bits}(A8|A16|XFP8)?": {**_MX, "num_bits": bits} for bits in (4, 6, 8)},
    "LUTB(_BLOCK32)?": {"num_bits": 3, "type": "codebook"},
}
"""The weights of the library's preset schemes, by a regex for their names. The first that matches counts."""


def groups(settings: Settings) -> list[dict[str, Any]]:
    """The config's groups that quantize weights. A group that is only a list of targets is named for a preset."""
    named = (settings.get("config_groups") or {}).items()
    spelled_out = (
        {"targets": each, "weights": _preset(name)} if isinstance(each, list) else each for name, each in named
    )
    return [group for group in spelled_out if group and group.get("weights")]


@functools.cache
def _preset(name: str) -> dict[str, Any] | None:
    for pattern, weights in _PRESETS.items():
        if re.fullmatch(pattern, name.upper()):
            return weights
    raise UnsupportedSetupError(
        f"This checkpoint's quantization_config has the group {name!r}, which is no preset that quantshard knows for "
        "compressed-tensors. Spell out its targets and weights in config.json."
    )


def schemes(settings: Settings) -> list[Scheme]:
    return [_scheme(group, settings.get("format", "dense")) for group in groups(settings)]


def _scheme(group: dict[str, Any], default_layout: str) -> Scheme:
    scheme = {"num_bits": 8, "type": "int", "symmetric": True, **group["weights"]}
    size, block = scheme.get("group_size"), scheme.get("block_structure")
    strategy = scheme.get("strategy") or ("tensor" if size is None else "group" if size > 0 else "channel")
    return scheme | {
        "type": scheme["type"].lower(),
        "strategy": strategy.lower(),
        "actorder": str(scheme.get("actorder")).lower(),
        "block_structure": list(map(int, block.split("x"))) if isinstance(block, str) else block,
        "targets": group["targets"],
        "format": group.get("format") or default_layout,
    }


@functools.cache
def _names_and_patterns(targets: tuple[str, ...]) -> tuple[frozenset[str], list[tuple[str, re.Pattern[str]]]]:
    """The targets as a set, and the regular expressions among them, compiled."""
    return frozenset(targets), [(each, re.compile(each[3:])) for each in sorted(targets) if each.startswith("re:")]


def _best_target(targets: Iterable[str], site: Site) -> str | None:
    """The target that matches the site: its exact name, or else a pattern, or else its class."""
    names, patterns = _names_and_patterns(tuple(targets))
    matches = (target for target, pattern in patterns if any(map(pattern.match, site.names)))
    return next(itertools.chain(filter(names.__contains__, site.names), matches, names & {"Linear"}), None)


def target_of(site: Site) -> str | None:
    """The target that decides the site's scheme. None if the config ignores the site."""
    if _best_target(site.settings.get("ignore") or (), site):
        return None
    return _best_target([target for group in groups(site.settings) for target in group["targets"]], site)


def scheme_for(site: Site) -> Scheme | None:
    by_target = {target: scheme for scheme in schemes(site.settings) for target in scheme["targets"]}
    return by_target.get(target_of(site))
