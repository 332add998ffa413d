"""Finds the patches, decides which of them apply, and wraps the libraries' functions.

A patch module imports the names below from here. They are loaded on first use, because every Python process under
`quantshard run` imports this package as it starts.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from quantshard.patching.patch import Hook, Patch, Proceed, after, before, for_saving

__all__ = ["Hook", "Patch", "Proceed", "after", "before", "for_saving"]


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.patch"), name)
