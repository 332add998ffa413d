"""Matches a module's path against an adapter's names and patterns, in a time that does not grow with their number."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping

_NAME = re.compile(r"(?:\^|\.\*)?((?:\w|\\?\.)+)\$?")
"""A pattern that only spells out the end of a path, such as `^model.layers.3.mlp.up_proj`."""


def endings(path: str) -> list[str]:
    """For `a.b.c`: `a.b.c`, `b.c` and `c`."""
    parts = path.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def parents(path: str) -> list[str]:
    """For `a.b.c`: `a` and `a.b`."""
    parts = path.split(".")
    return [".".join(parts[:stop]) for stop in range(1, len(parts))]


class Patterns:
    """peft's `rank_pattern` or `alpha_pattern`: the first regular expression that matches a path's end gives a value.

    Tools write an entry for each module. Those are looked up by their text, so that only few expressions are tried.
    """

    def __init__(self, values: Mapping[str, float], default: float) -> None:
        self._values, self._default, self._patterns = values, default, list(values)
        self._always_tried: list[int] = []
        self._by_layout: dict[tuple[int, ...], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        """Positions in `_patterns`, by the lengths of a name's parts and then by the name."""
        self._compiled = functools.cache(lambda pattern: re.compile(rf"(.*\.)?({pattern})$"))
        for position, pattern in enumerate(self._patterns):
            if match := _NAME.fullmatch(pattern):
                name = match[1].replace("\\", "")
                self._by_layout[tuple(map(len, name.split(".")))][name].append(position)
            else:
                self._always_tried.append(position)

    def value_for(self, path: str) -> float:
        found = [each for layout, names in self._by_layout.items() for each in names.get(_end_of(path, layout), ())]
        for position in sorted(found + self._always_tried):
            if self._compiled(pattern := self._patterns[position]).match(path):
                return self._values[pattern]
        return self._values.get(path, self._default)


def _end_of(path: str, lengths: tuple[int, ...]) -> str:
    """The path's last characters, with dots between parts of these lengths: a dot matches any character."""
    parts, stop = [], len(path)
    for length in reversed(lengths):
        parts.append(path[max(0, stop - length) : max(0, stop)])
        stop -= length + 1
    return ".".join(reversed(parts))
