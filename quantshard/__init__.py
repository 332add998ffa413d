"""Each of N ranks reads, quantizes and holds 1/N of a QLoRA model, under ZeRO-3 or FSDP."""

from quantshard.api import IncompatiblePatchError, PatchStatus, apply_patches, remove_patches, status
from quantshard.errors import RankError, UnsupportedSetupError
from quantshard.scope import disabled
from quantshard.zero_init import skip_zero_init

__all__ = [
    "IncompatiblePatchError",
    "PatchStatus",
    "RankError",
    "UnsupportedSetupError",
    "apply_patches",
    "disabled",
    "remove_patches",
    "skip_zero_init",
    "status",
]
