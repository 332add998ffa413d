"""Measures how much of an adapter's update a merged model has."""

import re
from typing import NamedTuple

import torch

from tests.support import merging


def scaled(adapter, factor):
    """A copy of the adapter, whose update is `factor` times as large."""
    copy = merging.copy_of(adapter)
    merging.edit_tensors(
        copy, lambda tensors: {key: each * (factor if "lora_B" in key else 1) for key, each in tensors.items()}
    )
    return copy


def in_float32(base, adapter, factor):
    """The tensors of `base`, decoded, plus `factor` times the update."""
    return merging.tensors_in(merging.merged(base, scaled(adapter, factor), "--dtype", "float32"))


class Share(NamedTuple):
    kept: float
    """The projection of the change on the update."""
    noise: float
    """The norm of the rest of the change, relative to that of the weights."""
    error: float
    """The distance from the exact result, relative to the norm of the update."""


def share(before, exact, written):
    """Compares three sets of tensors, by the keys at which the first two differ."""
    keys = [key for key in exact if not exact[key].equal(before[key])]
    start, end, found = (
        torch.cat([each[key].double().flatten() for key in keys]) for each in (before, exact, written)
    )
    update, change = end - start, found - start
    kept = change @ update / (update @ update)
    figures = kept, (change - kept * update).norm() / end.norm(), (found - end).norm() / update.norm()
    return Share(*map(float, figures))


def share_in(out, base, adapter):
    """The share that the merged model `out` has, when our own decoders read it."""
    return share(in_float32(base, adapter, 0), in_float32(base, adapter, 1), in_float32(out, adapter, 0))


def reported(capsys):
    """The share of the update and the noise that the last merge printed."""
    found = re.findall(r"keep ([\d.]+)% of the update.*?([\d.]+)% of the weights", capsys.readouterr().out)
    return [float(each) / 100 for each in found[-1]]


def bytes_in(folder):
    return {
        key: (each.dtype, each.shape, each.reshape(-1).view(torch.uint8).numpy().tobytes())
        for key, each in merging.tensors_in(folder).items()
    }


def changed_keys(base, out):
    """The keys whose bytes differ. All keys, dtypes and shapes must be the same."""
    before, after = bytes_in(base), bytes_in(out)
    assert {key: each[:2] for key, each in before.items()} == {key: each[:2] for key, each in after.items()}
    return {key for key in before if before[key] != after[key]}
