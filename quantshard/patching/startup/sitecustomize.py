"""Python runs this at start-up. It starts the import hook, and then runs the `sitecustomize` that this one hides."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_HERE = os.path.dirname(os.path.abspath(__file__))
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
_PACKAGES = (
    "quantshard",
    "accelerate_ext",
    "bitsandbytes_ext",
    "deepspeed_ext",
    "llamafactory_ext",
    "peft_ext",
    "torch_ext",
    "transformers_ext",
    "trl_ext",
)


class _OwnPackages:
    """Lets another environment's Python import quantshard's packages, but nothing else from the same folder."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        return PathFinder.find_spec(name, [_ROOT]) if name in _PACKAGES else None


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _OwnPackages)
    from quantshard.patching import import_hook

    if import_hook.VARIABLE in os.environ:
        import_hook.start(os.environ[import_hook.VARIABLE])
    _run_hidden_sitecustomize()
