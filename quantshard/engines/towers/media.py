"""Tells the ranks which of them have images, video or audio in a call's arguments."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _pytree as pytree

_TEXT = re.compile("mask|position|label|cache|past_key|inputs_embeds|encoder_outputs")
_AUDIO = re.compile("audio|speech|input_features|input_values")


@dataclass(frozen=True)
class Census:
    """What the ranks have in their batches. It is the same on all of them."""

    any_media: bool
    is_uneven: bool
    """Whether the ranks have different numbers of visual inputs, or of audio inputs."""
    lacks_ids: bool
    """Whether a rank has media, and its text as `inputs_embeds` alone."""


def take_census(
    args: Sequence[object], kwargs: Mapping[str, object], groups: Sequence[dist.ProcessGroup], device: torch.device
) -> Census:
    """Compare a call's arguments among the ranks, with one small all-reduce in each of `groups`."""
    named = [*(("", each) for each in args), *kwargs.items()]
    media = [name for name, value in named if not _TEXT.search(name) and _is_signal(name, value)]
    audio = sum(bool(_AUDIO.search(name)) for name in media)
    has_ids = any(isinstance(each, Tensor) for each in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs")))
    lacks_ids = bool(media) and not has_ids and kwargs.get("inputs_embeds") is not None
    counts = [len(media) - audio, audio]
    *most, visual, audio, any_lacks = largest([*counts, *(-each for each in counts), lacks_ids], groups, device)
    return Census(any(most), most != [-visual, -audio], bool(any_lacks))


def largest(values: Sequence[int], groups: Sequence[dist.ProcessGroup], device: torch.device) -> list[int]:
    """The largest of each value over the ranks. `groups` has one group for each dimension of their mesh."""
    tensor = torch.tensor(values, dtype=torch.int32, device=device)
    for group in groups:
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor.tolist()


def _is_signal(name: str, value: object) -> bool:
    """Whether an argument has pixels, samples or audio codes, as opposed to token ids, sizes or a scalar."""
    return any(
        each.ndim > 2 or (each.ndim == 2 and (each.is_floating_point() or bool(_AUDIO.search(name))))
        for each in pytree.tree_leaves(value)
        if isinstance(each, Tensor)
    )
