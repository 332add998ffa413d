"""Runs `quantshard plan` on a model's config."""

import json
from pathlib import Path

from quantshard.cli import main
from tests.support.ranks import scratch

SMALL = {"num_hidden_layers": 4, "hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16}
LLAMA, MIXTRAL = {"model_type": "llama", **SMALL}, {"model_type": "mixtral", **SMALL}


def saved(fields, name="config.json"):
    (path := Path(scratch(), name)).write_text(json.dumps(fields))
    return path.parent if name == "config.json" else path


def planned_for(capsys, model, *arguments):
    """The plan's JSON. `model` is a folder, or a config's fields."""
    capsys.readouterr()
    main(["plan", str(saved(model) if isinstance(model, dict) else model), *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def parts(planned):
    return planned["step"]["parts_gib"]
