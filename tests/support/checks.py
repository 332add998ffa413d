import pytest


def assert_trains_alike(outcomes, exact=True):
    """Each rank gave (losses, unsharded losses): the first are equal, and the steps lower them alike."""
    for losses, reference in outcomes:
        assert losses[0] == (reference[0] if exact else pytest.approx(reference[0], abs=0.02)), (losses, reference)
        assert losses == pytest.approx(reference, abs=0.03), (losses, reference)
        assert len(losses) == 1 or losses[-1] < losses[0]
