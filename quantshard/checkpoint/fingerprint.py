"""A fingerprint tells a checkpoint from another of the same shapes, by the first values of some of its tensors.

It does not depend on the checkpoint's name or files, nor on whether bfloat16 values are stored in float32.
"""

import itertools
import math
import re
import zlib
from collections import defaultdict
from typing import Any

import torch

from quantshard.checkpoint.stored_tensor import Stored, bytes_of

Fingerprint = dict[str, dict[str, Any]]
"""For some keys: the tensor's `shape`, whether it `is_float` in 16 bits or more, and the `crc32` of its sample."""

_OF_EACH_KIND = 8
"""How many tensors are sampled among those whose keys differ only in numbers, such as a layer's."""
_LATER_EXPERT = re.compile(r"experts\.[1-9]")
"""Sorting a large mixture's keys would take seconds, so the first expert stands for all."""


def fingerprint(tensors: Stored) -> Fingerprint:
    kinds = defaultdict[str, list[str]](list)
    for key in itertools.filterfalse(_LATER_EXPERT.search, tensors):
        kinds[re.sub(r"\d+", "", key)].append(key)
    result = {}
    for keys in kinds.values():
        keys.sort(key=lambda key: list(map(int, re.findall(r"\d+", key))))
        for key in {keys[(len(keys) - 1) * at // (_OF_EACH_KIND - 1)] for at in range(_OF_EACH_KIND)}:
            shape = list(tensors[key].shape)
            result[key] = {"shape": shape, "is_float": is_float(tensors[key]), "crc32": checksum(tensors[key], shape)}
    return dict(sorted(result.items()))


def is_float(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1)


def checksum(tensor: Any, shape: list[int]) -> int:
    """The CRC-32 of as many first values as a tensor of this `shape` gives: 1 in 128, but from 16 to 1,024."""
    count = min(max(math.prod(shape) // 128, 16), 1024, math.prod(tensor.shape))
    data = bytes_of(tensor, range(count))
    if count and is_float(tensor):
        data = bytes_of(torch.frombuffer(data, dtype=tensor.dtype).bfloat16())
    return zlib.crc32(data)
