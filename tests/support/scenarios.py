"""Finds the regression tests of one patch."""

import ast
import importlib
import re

from tests.support.ranks import ROOT


def cases_of(patch_id, way):
    for path in sorted(ROOT.glob("tests/issues/test_*.py")):
        source, module = path.read_text(), importlib.import_module(f"tests.issues.{path.stem}")
        for test in ast.parse(source).body:
            if f'shows_fault(way, "{patch_id}")' in ast.get_source_segment(source, test):
                # `parameterized` has made one function of each case.
                yield from (
                    case for name, case in vars(module).items() if re.fullmatch(rf"{test.name}_\d+_{way}", name)
                )
