"""Applies and removes the patches, and tells their states."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from quantshard.patching import activation, on_import, registry, scope
from quantshard.patching.activation import PatchStatus
from quantshard.patching.selection import Selection, as_ids


def apply_patches(
    only: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    *,
    quantize_experts: bool = False,
    strict: bool = False,
) -> dict[str, PatchStatus]:
    """Apply the patches that the installed libraries need, and return `status()`.

    `only` names patches that must apply (with those that they depend on), and `skip` names patches to leave
    out. `quantize_experts` also quantizes the fused experts of MoE models, which changes the numbers. With `strict`,
    a quantized model that would be loaded unsharded is an error, and so is a hook that cannot be installed. A later
    call adds to an earlier one.
    """
    on_import.finish()
    selection = Selection(None if only is None else as_ids(only), as_ids(skip), quantize_experts, strict)
    on_import.apply(activation.Activation(selection))
    return status()


def remove_patches() -> None:
    """Restore the libraries' own functions. A model that is already sharded stays sharded, and can be saved."""
    on_import.cancel()
    activation.reset()


def status() -> dict[str, PatchStatus]:
    """Each patch's state and the reason for it, by id."""
    on_import.finish()
    if activation.decided:
        return dict(activation.decided)
    probe, states = activation.Activation(Selection()), dict[str, PatchStatus]()
    for patch in registry.all_patches().values():
        obstacle = probe.obstacle(patch, states, on_import.is_due)
        state, reason = obstacle or ("skipped", "apply_patches() has not been called")
        states[patch.id] = PatchStatus(patch.id, patch.library, state, reason)
    return states


@contextmanager
def load_shares(ranks: object = None) -> Iterator[None]:
    """Inside the block, `from_pretrained` keeps only this rank's shard of a quantized model, for `fully_shard`.

    `ranks` is the `DeviceMesh` that `fully_shard` will get, or a process group; by default, all ranks. Each rank in
    it must make the same loads. If the patches are not on yet, this applies them, and they stay.
    """
    from quantshard.engines.fsdp import common as fsdp

    if not (activation.decided or on_import.is_waiting()):
        apply_patches()
    with scope.setting(fsdp.chosen_group, fsdp.group_for(ranks)):
        yield
