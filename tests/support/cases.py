"""Parametrizes a test, and says which of its cases each suite runs."""

import pytest


def cases(names, *, fast, slow=(), rest=(), among=None):
    """Like `pytest.mark.parametrize(names, ...)`, with each case assigned to a suite.

    Args:
        names: The test's arguments, separated by commas.
        fast: The cases of `make test`. Between them they should reach every engine, format and layout once.
        slow: Cases that reach a code path of their own, but take too long for `make test`. CI runs them too.
        rest: Cases that only combine paths which others reach. `make test-slow` runs them, and CI does not.
        among: All the cases, such as a product, in place of `rest`. Those that `fast` and `slow` do not name are
            marked `rest`, and naming one that is not among them is an error.
    """
    chosen = [*fast, *slow, *rest]
    if repeated := [case for case in chosen if chosen.count(case) > 1]:
        raise ValueError(f"cases named twice: {repeated}")
    if among is not None:
        among = list(among)
        if unknown := [case for case in chosen if case not in among]:
            raise ValueError(f"no such cases: {unknown}")
        rest = [case for case in among if case not in [*fast, *slow]]
    suites = (fast, ()), (slow, pytest.mark.slow), (rest, pytest.mark.rest)
    parameters = [
        pytest.param(*(case if "," in names else [case]), marks=marks, id=_label(case))
        for suite, marks in suites
        for case in suite
    ]
    return pytest.mark.parametrize(names, parameters)


def _label(value):
    """A case's id, such as `zero3-llama-bits=8`."""
    if isinstance(value, dict):
        return ",".join(f"{key}={_label(each)}" for key, each in value.items()) or "defaults"
    if isinstance(value, (tuple, list)):
        return "-".join(map(_label, value)) or "none"
    return str(value)
