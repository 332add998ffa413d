"""`quantshard run`: runs a script, a module or a program, and patches every Python process that it starts."""

import os
import runpy
import signal
import sys
from argparse import Namespace

from quantshard.cli import fail
from quantshard.errors import IncompatiblePatchError
from quantshard.patching import import_hook
from quantshard.patching.selection import Selection

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(import_hook.__file__)), "startup")
"""A folder whose sitecustomize.py applies the patches in every Python process that has it on PYTHONPATH."""


def main(options: Namespace) -> None:
    name, arguments = options.name, options.arguments
    if options.local_rank is not None:
        arguments.insert(0, f"--local_rank={options.local_rank}")
    only = tuple(options.only) if options.only else None
    selection = Selection(only, tuple(options.skip), options.quantize_experts, options.strict)
    selection = selection.within(Selection.decode(os.environ.get(import_hook.VARIABLE, "")))
    is_python = options.is_module or _is_python_script(name)
    _check_selection(selection, is_python)
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != _STARTUP]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *(inherited if any(inherited) else ())])
    os.environ[import_hook.VARIABLE] = selection.encode()
    if not is_python:
        return _exec(name, arguments)

    # Python code runs in this process, so that the interpreter's flags, and any debugger or profiler, still apply.
    sys.argv = [name, *arguments]
    sys.path[0] = os.getcwd() if options.is_module else os.path.dirname(os.path.realpath(name))
    import_hook.start(selection.encode())
    if options.is_module:
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]  # What `python -m` calls.
    else:
        runpy.run_path(name, run_name="__main__")


def _check_selection(selection: Selection, is_python: bool) -> None:
    """Refuse a selection of patches that cannot work, once here and not in every worker.

    Library versions are checked only for Python code, since another program may use another environment.
    """
    if selection.only or selection.skip or (selection.strict and is_python):
        from quantshard.patching.activation import Activation

        try:
            activation = Activation(selection)
            if is_python:
                activation.decide(may_import=lambda module: False)
        except (ValueError, IncompatiblePatchError) as error:
            fail(str(error))


def _is_python_script(path: str) -> bool:
    """Whether this interpreter can run `path` itself: a script, an archive, or a folder with a __main__.py."""
    if os.path.isdir(path):  # Not every folder: in TRL's repository, `trl` still means the program.
        return os.path.isfile(os.path.join(path, "__main__.py"))
    if path.endswith((".py", ".pyc", ".pyz", ".zip")) or not os.path.isfile(path):  # It may be a pipe.
        return os.path.exists(path)
    with open(path, "rb") as file:
        line = file.readline(256)
    if not line.startswith(b"#!"):
        return b"\0" not in line and not path.endswith(".sh")
    folder = os.path.dirname(os.path.realpath(path))
    is_from_other_environment = os.fsencode(folder + os.sep) in line and folder != os.path.dirname(sys.executable)
    return b"python" in line and not is_from_other_environment


def _exec(program: str, arguments: list[str]) -> None:
    """Replace this process with `program`, so that it gets the signals and gives the exit status."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    folders = [*os.get_exec_path(), os.path.dirname(sys.executable)]  # An environment need not be activated.
    candidates = [program] if os.sep in program else [os.path.join(folder, program) for folder in (*folders, ".")]
    if not (found := [path for path in candidates if os.path.isfile(path)]):
        fail(f"no such script: {program}" if program.endswith(".py") else f"no such script or command: {program}")
    path = next((path for path in found if os.access(path, os.X_OK)), found[0])
    try:
        os.execv(path, [path, *arguments])
    except OSError as error:
        fail(f"cannot run {program}: {error.strerror}")
