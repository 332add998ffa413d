"""Refuses tensors whose values cannot be right: codes that nothing decoded, NaN and infinities."""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from quantshard import ranges
from quantshard.checkpoint import is_one_byte
from quantshard.cli.merge import lazy
from quantshard.cli.merge.target import Adapted
from quantshard.errors import CommandError
from quantshard.mapping.key_map import PER_EXPERT, KeyMap

_OF_CODES = re.compile(r"weight|packed|blocks$")
_OF_SCALES = re.compile(r"scale|zero|absmax|quant|SCB|g_idx")


def is_finite(values: Tensor) -> bool:
    """The extremes tell, in one pass and with no mask as large as the tensor."""
    return not (values.is_floating_point() and values.numel()) or all(map(math.isfinite, torch.aminmax(values)))


def _are_codes(value: lazy.Value) -> bool:
    return is_one_byte(value) or not value.dtype.is_floating_point


def check_adapter(model: Adapted, tensors: Mapping[str, lazy.Saved]) -> None:
    """Reads all of the adapter, so that a long merge does not fail at its end."""
    # A saved module's buffers may be counters, or bounds that are infinite.
    buffers = {id(each) for key, each in model.saved.items() if not isinstance(model.names.empty[key], nn.Parameter)}
    for key, tensor in ((key, each) for key, each in tensors.items() if id(each) not in buffers):
        if _are_codes(tensor):
            raise CommandError(
                f"the adapter's {key} is {tensor.dtype}, so it is quantized. Save the adapter without that layer."
            )
        spans = ranges.pieces(range(math.prod(tensor.shape)), lazy.BLOCK_VALUES)
        if not all(is_finite(lazy.flat(tensor, span)) for span in spans):
            raise CommandError(
                f"the adapter's {key} has NaN or infinite values, so its training diverged. Use an earlier checkpoint."
            )


def check_decoded(names: KeyMap, parameters: Mapping[str, lazy.Value], others: Mapping[str, lazy.Value]) -> None:
    """`parameters` are the base's tensors by the model's keys, and `others` those that the model has no key for."""
    way_out = "Merge into the 16-bit base."
    for key, value in parameters.items():
        if isinstance(names.empty[key], nn.Parameter) and names.empty[key].is_floating_point() and _are_codes(value):
            raise CommandError(
                f"the base's {key} is {value.dtype}, and its config does not say how to decode it. {way_out}"
            )
    for key, value in others.items():
        if _belongs_to_a_quantized_layer(names, key, value):
            raise CommandError(
                f"the base's {key} is of a quantized layer, and its config does not say how to decode it. {way_out}"
            )


def _belongs_to_a_quantized_layer(names: KeyMap, key: str, value: lazy.Value) -> bool:
    """Old checkpoints also have attention masks and position ids that the model does not know. Those pass."""
    path, _, name = key.rpartition(".")
    if _are_codes(value) and (value.dtype.is_floating_point or _OF_CODES.search(name)):
        return True
    if not _OF_SCALES.search(name):
        return False
    is_of_weights = ".weight." in key or name.startswith(("weight", "gate_up_proj", "down_proj"))
    return is_of_weights or bool(PER_EXPERT.fullmatch(key)) or _is_matrix(names, f"{path}.weight")


def _is_matrix(names: KeyMap, key: str) -> bool:
    return getattr(names.empty.get(names.target(key).key), "ndim", 0) == 2
