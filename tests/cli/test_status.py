"""`quantshard status` and `--version`."""

import json
import subprocess
import sys

import pytest
import transformers as tf

import quantshard
from quantshard import PatchStatus
from quantshard.cli import main
from quantshard.cli.status import outlook
from quantshard.patching import registry, requirements
from tests.support.ranks import have


@pytest.mark.rest
def test_status_as_json_is_all_that_stdout_gets():
    output = subprocess.run([sys.executable, "-m", "quantshard", "status", "--json"], capture_output=True, check=True)
    status = json.loads(output.stdout)
    assert status["versions"]["transformers"] == tf.__version__
    assert [patch["id"] for patch in status["patches"]] == list(registry.all_patches())


def outlooks(**versions):
    installed = {**dict.fromkeys(requirements.OLDEST, "99"), **versions}
    states = {
        patch.id: PatchStatus(patch.id, patch.library, *(requirements.rule_out(patch, installed) or ("applied", "")))
        for patch in registry.all_patches().values()
    }
    return [outlook(engine, states, installed) for engine in ("ZeRO-3", "FSDP1", "FSDP2")]


@pytest.mark.parametrize(
    ("versions", "sharded", "advice"),
    [
        ({"torch": "2.6.0"}, [True, True, False], "needs torch>=2.8, found 2.6.0"),
        ({"deepspeed": None}, [False, True, True], "deepspeed is not installed"),
        ({"bitsandbytes": None}, [True] * 3, ""),
        ({"bitsandbytes": "0.45.5"}, [False] * 3, "needs bitsandbytes>=0.46.1, found 0.45.5"),
    ],
)
def test_each_engines_outlook_says_what_to_upgrade(versions, sharded, advice):
    assert outlooks(**versions) == [(each, "" if each else advice) for each in sharded]


def test_status_ends_with_a_line_for_each_engine(capsys):
    try:
        main(["status"])
    finally:
        quantshard.remove_patches()
    expected = {"ZeRO-3": have("deepspeed"), "FSDP1": True, "FSDP2": have("torch>=2.8")}
    for line, (engine, sharded) in zip(capsys.readouterr().out.splitlines()[-3:], expected.items(), strict=True):
        assert line.startswith(f"{engine}: a load would {'be' if sharded else 'not be'} sharded")


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"quantshard {quantshard.__version__}\n"
