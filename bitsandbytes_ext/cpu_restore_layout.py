"""On a CPU with AVX-512 BF16, a 4-bit layer still trains and saves correctly after a forward pass in eval mode.

That pass repacks the weight in place for a kernel that has no backward, and saving restores it with its scales
transposed. This patch turns the repacking off. A layer made inside `quantshard.disabled()` keeps the faster kernel.
"""

from typing import Any

from quantshard.patching import Patch, after, scope


def _turn_off_repacking(self: Any) -> None:
    if not scope.is_disabled():
        self.support_avx512bf16_for_cpu = False


PATCH = Patch(
    module=__name__,
    symptom="After an evaluation on a CPU with AVX-512 BF16, a 4-bit layer passes no gradient and is saved wrongly",
    fixed_in="bitsandbytes<0.49",
    landed=("bitsandbytes.nn.modules:Linear4bit._restore_layout",),
    hooks=(after("bitsandbytes.nn.modules:Linear4bit.__init__", _turn_off_repacking),),
)
