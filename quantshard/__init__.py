"""Each of N ranks reads, quantizes and holds 1/N of a QLoRA model, under ZeRO-3 or FSDP."""

# Every process of `quantshard run` imports this package, so each name is imported only when it is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from quantshard.api import apply_patches, load_shares, remove_patches, status
    from quantshard.errors import IncompatiblePatchError, RankError, UnsupportedSetupError
    from quantshard.loading.zero_init import skip_zero_init
    from quantshard.patching.activation import PatchStatus
    from quantshard.patching.scope import disabled

__version__ = "0.2.0"
__path__.append(f"{__path__[0]}/pickled")

__all__ = [
    "IncompatiblePatchError",
    "PatchStatus",
    "RankError",
    "UnsupportedSetupError",
    "apply_patches",
    "disabled",
    "load_shares",
    "remove_patches",
    "skip_zero_init",
    "status",
]


def __getattr__(name: str) -> object:
    from importlib import import_module

    for module in ("errors", "patching.scope", "api", "loading.zero_init") if name in __all__ else ():
        if value := vars(import_module(f"{__name__}.{module}")).get(name):
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> "list[str]":
    return sorted({*globals(), *__all__})
