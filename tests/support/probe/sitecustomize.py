"""Measures each rank of an unedited program from the outside. It does nothing in the launchers."""

import os

if "RANK" in os.environ and "PROBE_FOLDER" in os.environ:
    from tests.support import probing

    probing.start(os.environ.pop("PROBE_FOLDER"))
