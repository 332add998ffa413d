"""A 4-bit weight's scales become a parameter of its FSDP unit, so they are sharded, gathered and freed with it."""

from torch import nn

from accelerate_ext import fsdp2_packed_weights, fsdp_save_scales
from quantshard.engines.fsdp import common as fsdp, fsdp1, fsdp2
from quantshard.patching import Hook, Patch, Proceed, before
from torch_ext import fsdp1_packed_weights


def _make_fsdp1_unit(state: nn.Module, fully_sharded_module: nn.Module) -> None:
    fsdp.add_scales(fsdp1.own_slots(state, fully_sharded_module))


def _make_fsdp2_unit(proceed: Proceed, params: list[nn.Parameter], modules: list[nn.Module]) -> None:
    added = fsdp.add_scales(fsdp2.own_slots(params, modules))
    proceed(params=[*params, *(scales.words for _, _, scales in added)])
    # FSDP2 keeps its own reference. Out of the module tree, the scales add no parameter and no key.
    for module, name, _ in added:
        delattr(module, name)


PATCH = Patch(
    module=__name__,
    symptom="Under FSDP, every rank keeps all 4-bit scales",
    needs=("bitsandbytes",),
    requires=("fsdp_save_scales",),
    proposed_to="accelerate",
    hooks=(
        # The diffs of these patches expect every rank to have all the scales.
        *fsdp1_packed_weights.PATCH.shared_hooks,
        *fsdp2_packed_weights.PATCH.shared_hooks,
        *fsdp_save_scales.PATCH.shared_hooks,
        before(fsdp1.UNIT, _make_fsdp1_unit, beside="fsdp1_packed_weights"),
        Hook(fsdp2.UNIT, _make_fsdp2_unit, beside="fsdp2_packed_weights"),
    ),
)
