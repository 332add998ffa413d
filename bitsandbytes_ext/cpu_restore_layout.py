"""On a CPU with AVX-512 BF16, a 4-bit layer still trains and saves rightly after a forward pass in eval mode.

That pass repacks the weight in place for a kernel that has no backward, and saving restores it with its scales
transposed. Here a layer keeps its layout. One that is made inside `quantshard.disabled()` gets the faster kernel.
"""

from typing import Any

from quantshard.patching import scope
from quantshard.patching.patch import Hook, Patch, Proceed


def _init(proceed: Proceed, self: Any) -> None:
    proceed()
    if not scope.is_disabled():
        self.support_avx512bf16_for_cpu = False


PATCH = Patch(
    module=__name__,
    symptom="After an evaluation on a CPU with AVX-512 BF16, a 4-bit layer passes no gradient and is saved wrongly",
    fixed_in="bitsandbytes<0.49",
    landed=("bitsandbytes.nn.modules:Linear4bit._restore_layout",),
    hooks=(Hook("bitsandbytes.nn.modules:Linear4bit.__init__", _init),),
)
