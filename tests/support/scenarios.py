"""Finds the regression tests of one patch."""

import ast
import functools
import importlib
import re

from tests.support.ranks import ROOT


def cases_of(patch_id, way):
    """Each case in `tests/issues` that can show the patch's symptom, as a function that runs it in that way."""
    for path in sorted(ROOT.glob("tests/issues/test_*.py")):
        source = path.read_text()
        if patch_id not in source:
            continue
        module = importlib.import_module(f"tests.issues.{path.stem}")
        for test in ast.parse(source).body:
            if f'shows_fault(way, "{patch_id}")' in ast.get_source_segment(source, test):
                yield from _cases_of_test(module, test.name, way)


def _cases_of_test(module, name, way):
    # `parameterized.expand` makes a function of each case, and `cases` leaves them in a mark.
    yield from (case for key, case in vars(module).items() if re.fullmatch(rf"{name}_\d+_{way}", key))
    test = getattr(module, name)
    for mark in getattr(test, "pytestmark", ()):
        if mark.name == "parametrize":
            for values in (getattr(case, "values", [case]) for case in mark.args[1]):  # A `param`, or just a way.
                if values[0] == way:
                    yield functools.wraps(test)(functools.partial(test, *values))
