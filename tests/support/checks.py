"""Assertions about losses and warnings that many tests make."""

import contextlib
import re
import warnings

import pytest
import torch


def assert_trains_alike(outcomes, exact=True):
    """Checks each rank's (losses, unsharded losses): the first losses are equal, and the later ones close."""
    for losses, reference in outcomes:
        assert losses[0] == (reference[0] if exact else pytest.approx(reference[0], abs=0.02)), (losses, reference)
        assert losses == pytest.approx(reference, abs=0.03), (losses, reference)
        assert len(losses) == 1 or losses[-1] < losses[0]


@contextlib.contextmanager
def our_warnings():
    """A list that gets quantshard's warnings when the block ends."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if str(each.message).startswith("quantshard: ")]


@contextlib.contextmanager
def only_rank0_warns(match):
    """Checks that the block gives one warning that matches on rank 0, and none on other ranks."""
    with our_warnings() as messages:
        yield
    assert sum(bool(re.search(match, each)) for each in messages) == (torch.distributed.get_rank() == 0), messages
