"""MiMo-V2-Flash's FP8 keys and values, whose blocks of scales start anew with each attention head.

Each head's K and V rows were quantized as one matrix, and then stored apart. With 192 and 128 rows in blocks of 128:

    rows of one head    K 0..127  |  K 128..191  V 0..63  |  V 64..127
    scales              k_proj's  |  k_proj's             |  v_proj's

Each layer therefore gets a second copy of its scales, laid out as a regular grid of blocks of 64 rows.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from quantshard.checkpoint import stack_tensors, unstack
from quantshard.formats import Settings
from quantshard.mapping.key_map import KeyMap
from quantshard.ranges import ceil_div

_KEY_SCALES, _VALUE_SCALES = ".k_proj.weight_scale_inv", ".v_proj.weight_scale_inv"


def regrouped_scales(key_map: KeyMap, tensors: Mapping[str, Any], settings: Settings) -> Iterator[tuple[str, Any]]:
    """The checkpoint's path and the regular scales of each layer whose blocks go by head. Nothing is read."""
    if key_map.model.config.model_type != "mimo_v2_flash" or not (block := settings.get("weight_block_size")):
        return
    for path in (key.removesuffix(_KEY_SCALES) for key in tensors if key.endswith(_KEY_SCALES)):
        attention = key_map.modules.get(key_map.module_path(path))
        if attention is not None and path + _VALUE_SCALES in tensors:
            regular = _regrouped(attention, tensors[path + _KEY_SCALES], tensors[path + _VALUE_SCALES], block[0])
            yield from zip((f"{path}.k_proj", f"{path}.v_proj"), regular, strict=False)


def _regrouped(attention: Any, of_keys: Any, of_values: Any, block: int) -> list[Any]:
    """The regular scales of K and of V. Empty unless the stored ones have the shapes of blocks by head."""
    key_rows, rows = attention.head_dim, attention.head_dim + attention.v_head_dim
    heads, key_blocks = attention.k_proj.out_features // key_rows, ceil_div(key_rows, block)
    counts = key_blocks, ceil_div(rows, block) - key_blocks
    expected = [(of_keys.dtype, (heads * count, *of_keys.shape[1:])) for count in counts]
    is_regular = heads * key_blocks == ceil_div(heads * key_rows, block)
    if is_regular or [(each.dtype, tuple(each.shape)) for each in (of_keys, of_values)] != expected:
        return []
    stored = list(zip(map(unstack, (of_keys, of_values)), counts, strict=True))
    by_head = [[each[head * count + at] for each, count in stored for at in range(count)] for head in range(heads)]
    step = math.gcd(block, key_rows, rows)
    return [
        stack_tensors([scales[row // block] for scales in by_head for row in own])
        for own in (range(0, key_rows, step), range(key_rows, rows, step))
    ]
