"""`quantshard run`: what it starts, what it passes through, and when the patches go on."""

import json
import os
import signal
import subprocess
import sys
import venv

import packaging
import pytest

from tests.support import commands
from tests.support.commands import QUANTSHARD
from tests.support.ranks import ROOT

REPORT = """
import json, sys
from quantshard.patching import import_hook
print(json.dumps([sys.argv[1:], __name__, import_hook.selection]))
"""
IS_PATCHED = """
import bitsandbytes
print(hasattr(bitsandbytes.matmul_4bit, "__wrapped__"))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "report.py").write_text(REPORT)
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(REPORT)
    (tmp_path / "bin").mkdir()
    (tmp_path / "tool").mkdir()  # As `trl` in TRL's repository.
    programs = {"bin/tool": f"#!{sys.executable}\n{REPORT}", "job.sh": '#!/bin/sh\npython report.py "$@"\n'}
    for name, text in programs.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    return tmp_path


def printed(line, folder, *paths):
    env = commands.environment(*paths)
    env["PATH"] += f"{os.pathsep}{folder}/bin"
    return commands.run(line, folder, env).stdout.strip()


@pytest.mark.parametrize(
    "command",
    ["report.py", "app", "-m report", "-m app", "tool", "bin/tool", "./job.sh", "-- tool", "env A=1 python report.py"],
)
def test_each_kind_of_command_gets_its_arguments_and_the_options(folder, command):
    arguments = ["--s", "--strict", "-m", "--", "--help", "--local", "a b", ""]
    line = f"{QUANTSHARD} run --quantize-experts {command} --s --strict -m -- --help --local 'a b' ''"
    assert json.loads(printed(line, folder)) == [arguments, "__main__", "on,quantize_experts"]


def test_a_run_inside_another_keeps_the_outer_options(folder):
    line = f"{QUANTSHARD} run --quantize-experts {QUANTSHARD} run env python report.py"
    assert json.loads(printed(line, folder))[2] == "on,quantize_experts"


def test_another_environments_console_script_runs_there_even_without_torch(folder):
    venv.create(folder / "other")
    script = folder / "other/bin/tokenize"
    script.write_text(f"#!{folder}/other/bin/python\nimport sys, transformers\nprint(sys.prefix)")
    script.chmod(0o755)
    (folder / "site").mkdir()
    (folder / "site/packaging").symlink_to(packaging.__path__[0])
    (folder / "site/transformers.py").touch()  # Only its name matters.
    env = {**commands.environment(), "PYTHONPATH": str(folder / "site")}
    result = commands.run(f"{QUANTSHARD} run --strict {script}", ROOT, env)
    assert (result.stdout.strip(), result.stderr) == (str(folder / "other"), "")


def test_deepspeeds_local_rank_reaches_the_script(folder):
    assert json.loads(printed(f"{QUANTSHARD} --local_rank=1 run report.py x", folder))[0] == ["--local_rank=1", "x"]


@pytest.mark.parametrize("command", ["leave.py", "python leave.py", "-m leave"])
def test_the_exit_status_passes_through(folder, command):
    (folder / "leave.py").write_text("raise SystemExit(17)")
    assert commands.attempt(f"{QUANTSHARD} run {command}", folder).returncode == 17


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGPIPE])
def test_signals_reach_the_command(folder, number):
    line = [*QUANTSHARD.split(), "run", "sh", "-c", "echo ready; exec sleep 30"]
    with subprocess.Popen(line, env=commands.environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(10) == -number


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nonesuch.py", "no such script: nonesuch.py"),
        ("nonesuch", "no such script or command: nonesuch"),
        ("--strict", "COMMAND"),
        ("--skip typo tool", "unknown patch 'typo'"),
    ],
)
def test_a_mistake_gets_one_line(folder, arguments, message):
    result = commands.attempt(f"{QUANTSHARD} run {arguments}", folder)
    assert result.returncode
    assert message in result.stderr
    assert "\n" not in result.stderr.strip()


def test_an_existing_sitecustomize_runs_once_and_keeps_its_name(folder):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(
        "import sys\nsys.runs = getattr(sys, 'runs', 0) + 1\nMARK = 'theirs'"
    )
    code = "import sys, sitecustomize; print(sys.runs, sitecustomize.MARK)"
    assert printed(f'{QUANTSHARD} run python -c "{code}"', folder, folder / "site") == "1 theirs"


def test_a_process_that_imports_no_library_loads_next_to_nothing(folder):
    code = "import sys; print(*sys.modules)"
    plain, watched = (set(printed(f'{run} python -c "{code}"', folder).split()) for run in ("", f"{QUANTSHARD} run"))
    ours = {
        "sitecustomize",
        "quantshard",
        *(f"quantshard.patching{part}" for part in ("", ".import_hook", ".libraries")),
    }
    assert "quantshard.patching.import_hook" in watched
    assert watched - plain - ours <= {
        "importlib",
        "importlib._bootstrap",
        "importlib._bootstrap_external",
        "importlib.machinery",
        "warnings",
    }


@pytest.mark.rest
def test_a_grandchild_in_an_environment_without_quantshard_is_patched(folder):
    venv.create(folder / "other")
    libraries = os.pathsep.join(entry for entry in sys.path if entry.endswith("site-packages"))
    (folder / "check.py").write_text(IS_PATCHED)
    env = {**commands.environment(), "PYTHONPATH": libraries}
    line = f"{QUANTSHARD} run sh -c 'cd {folder} && other/bin/python check.py'"
    assert commands.run(line, ROOT, env).stdout.strip() == "True"


IN_ANY_ORDER = """
import importlib, json, sys
imported = []
for name in sys.argv[1:]:
    importlib.import_module(name)
    imported.append(sorted({"accelerate", "bitsandbytes", "deepspeed", "peft", "transformers"} & sys.modules.keys()))
hooks = None
if "quantshard" in sys.modules:
    import quantshard
    from quantshard.patching import patcher

    def by_target():
        targets = {}
        for hook in patcher._installed:
            targets.setdefault(hook.target, []).append(hook.wrapper)
        return targets

    early, states = by_target(), quantshard.status()
    late = by_target()
    quantshard.remove_patches()
    assert quantshard.apply_patches() == states
    assert by_target() == late
    hooks = [sorted(early), sorted(late)]
print(json.dumps([imported, hooks]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "order",
    [
        "accelerate transformers transformers.training_args transformers.modeling_utils bitsandbytes peft deepspeed",
        "peft deepspeed",
        "deepspeed transformers.models.auto.auto_factory",
    ],
)
def test_patches_go_on_with_their_libraries_and_import_no_other(folder, order):
    pytest.importorskip("deepspeed")
    (folder / "order.py").write_text(IN_ANY_ORDER)
    line = f"python order.py {order} transformers.trainer bitsandbytes"
    stock, patched = (
        json.loads(printed(f"{run} {line}", folder).splitlines()[-1]) for run in ("", f"{QUANTSHARD} run --strict")
    )
    assert patched[0] == stock[0]
    assert patched[1][0] == patched[1][1]


@pytest.mark.rest
def test_the_options_decide_in_a_child(folder):
    (folder / "check.py").write_text(IS_PATCHED)
    assert printed(f"{QUANTSHARD} run --skip release_4bit_weights python check.py", folder) == "False"
    assert printed(f"{QUANTSHARD} run --only release_4bit_weights check.py", folder) == "True"


@pytest.mark.gpu
def test_a_worker_can_still_choose_its_gpu(folder):
    code = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''; import peft, torch; print(torch.cuda.is_available())"
    (folder / "choose.py").write_text(f"import transformers\n{code}")
    assert printed(f"{QUANTSHARD} run choose.py", folder).splitlines()[-1] == "False"
