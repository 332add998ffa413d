"""`quantshard status`: prints library versions, each patch's state, and whether each engine would shard a load."""

import contextlib
import dataclasses
import json
import sys
import warnings
from argparse import Namespace
from collections.abc import Mapping

from quantshard import api
from quantshard.patching import activation, fallback, requirements
from quantshard.patching.selection import Selection


def main(options: Namespace) -> None:
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():  # DeepSpeed prints while it is imported.
        warnings.filterwarnings("ignore", "quantshard: ")  # The table says the same.
        activation.Activation(Selection()).advance()  # Unlike `apply_patches`, this imports the trainers too.
        states = api.status()
    versions = requirements.installed_versions()
    engines = {engine: outlook(engine, states, versions) for engine in fallback.ENGINE_PATCHES}
    if options.json:
        patches = list(map(dataclasses.asdict, states.values()))
        rows = [{"engine": name, "sharded": sharded, "note": note} for name, (sharded, note) in engines.items()]
        print(json.dumps({"versions": versions, "patches": patches, "engines": rows}, indent=2))
        return
    print(", ".join(f"{name} {version or 'not installed'}" for name, version in versions.items()), end="\n\n")
    width = max(map(len, states)) + 2
    for patch in states.values():
        print(f"{patch.id:<{width}}{patch.state:<14}{patch.reason}")
    print()
    for name, (sharded, note) in engines.items():
        print(f"{name}: a load would {'be' if sharded else 'not be'} sharded{note and f' ({note})'}")


def outlook(
    engine: str, states: Mapping[str, activation.PatchStatus], versions: requirements.Versions
) -> tuple[bool, str]:
    """Whether a load under this engine would be sharded, and a note on what to install or upgrade."""
    if missing := activation.missing_for(engine, states):
        causes = [states[each] for each in fallback.ENGINE_PATCHES[engine] if states[each].state != "skipped"]
        reasons = [part for entry in causes if not entry.is_in_effect for part in entry.reason.split("; ")]
        return False, "; ".join(dict.fromkeys(reasons or [missing.reason]))
    notes = []
    if engine == "FSDP2" and not requirements.satisfied("accelerate>=1.6", versions):
        notes.append("only with load_shares: Trainer and accelerate need accelerate>=1.6 for FSDP2")
    if not (reader := states["read_own_share"]).is_in_effect:
        notes.append(f"each rank still reads the whole checkpoint: reading a share {reader.reason}")
    return True, "; ".join(notes)
