"""Expert parallelism under FSDP2: a unit's all-gather leaves out the stacks, and their shards are read in place."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantshard.distributed import as_bytes
from quantshard.engines.experts import rules
from quantshard.engines.experts.shards import ExpertShards, Slot, forget_copies, most
from quantshard.engines.fsdp import fsdp2
from quantshard.engines.fsdp.forward_prefetch import ForwardPrefetch
from quantshard.patching import patcher

_SAMPLED_BYTES = 1024


class Fsdp2Shards(ExpertShards):
    """The parameters of all units below a root `FSDPState`."""

    def __init__(self, root: Any) -> None:
        self._root = root._modules[0]
        self._places: dict[Slot, tuple[Any, Any]] = {
            (each._module_info.module, each._module_info.param_name): (unit, each)
            for state in root._state_ctx.all_states
            for unit in fsdp2.units_of(state)
            for each in unit.fsdp_params
        }

    def sharded_experts(self, model: nn.Module) -> list[nn.Module]:
        """The first one's mesh gives `group` and `replicas`."""
        found = {}
        for module in rules.expert_modules(model):
            places = [self._places.get((module, each.name)) for each in rules.stacks_of(module)]
            if all(place and getattr(place[1].mesh_info, "shard_mesh_size", 1) > 1 for place in places):
                found[module] = self._places[module, rules.stacks_of(module)[0].name][1].mesh_info
        for mesh in list(found.values())[:1]:
            self.group, self.replicas = mesh.shard_process_group, getattr(mesh, "replicate_process_group", None)
        return list(found)

    def obstacle(self, slots: Sequence[Slot]) -> str | None:
        kept = {self._places[slot][1] for slot in slots}
        for unit, parameter in map(self._places.__getitem__, slots):
            if parameter.offload_to_cpu:
                return rules.OFFLOADED
            if not unit._reshard_after_forward:
                return "reshard_after_forward is off for their unit"
            if parameter.mesh_info.shard_process_group is not self.group or parameter.fsdp_placement.dim:
                return "they are not all sharded by rows over the same ranks"
            if kept.issuperset(unit.fsdp_params):
                return "they have an FSDP unit of their own"
        return None

    def shard(self, slot: Slot) -> Tensor:
        return self._places[slot][1]._sharded_param_data

    def is_gathered(self, slot: Slot) -> bool:
        return bool(self._places[slot][1].sharded_state.name == "UNSHARDED")

    def runs_gathered(self, module: nn.Module) -> bool:
        """In training, only if they stay gathered until the backward pass."""
        slots = [(module, each.name) for each in rules.stacks_of(module)]
        is_training = module.training and torch.is_grad_enabled()
        return all(
            self.is_gathered(slot) and not (is_training and self._places[slot][0]._reshard_after_forward)
            for slot in slots
        )

    def stop_gathering(self, slots: Sequence[Slot]) -> None:
        places = [self._places[slot] for slot in slots]
        kept, units = {parameter for _, parameter in places}, list(dict.fromkeys(unit for unit, _ in places))
        for unit in units:
            unit._with_experts = unit.fsdp_params
            unit._without_experts = [each for each in unit.fsdp_params if each not in kept]
            patcher.mix_in(unit, _PassingOverExperts)
        for module, name in slots:
            module._register_load_state_dict_pre_hook(functools.partial(_note_load, name), with_module=True)
        self._watch_for_writes(slots)
        ForwardPrefetch(self._root, units)

    def _watch_for_writes(self, slots: Sequence[Slot]) -> None:
        """Have each pass begin by comparing a sample of the shards with the last pass's.

        `torch.distributed.checkpoint.load` overwrites them in place, which no hook or version counter shows.
        """

        def sample() -> Tensor:
            shards = (as_bytes(self.shard(slot)) for slot in slots)
            return torch.cat([each[:: 1 + len(each) // _SAMPLED_BYTES] for each in shards])

        known = sample()

        @torch.compiler.disable
        def check(module: nn.Module, args: object) -> None:
            nonlocal known
            if not self.runs_gathered(module):
                before, known = known, sample()
                if most(not known.equal(before), [self.group], known.device):
                    for owner, _ in slots:
                        forget_copies(owner)

        slots[0][0].register_forward_pre_hook(check)


def _note_load(name: str, module: nn.Module, state_dict: Mapping[str, object], prefix: str, *args: object) -> None:
    if prefix + name in state_dict:
        forget_copies(module)


class _PassingOverExperts:
    """A mixin for an `FSDPParamGroup`, which lists its stacks only while it is sharded, or if a script asks for them.

    A script does that with `unshard()`, or by turning off resharding. It may then run the model on one rank alone.
    """

    gathers_experts = True

    def unshard(self: Any, *args: object, **kwargs: object) -> None:
        if self._training_state.name == "IDLE" and self.fsdp_params is self._without_experts:
            self.wait_for_unshard()  # A prefetch may be under way, without the experts.
        if self._all_gather_result is None:
            # Backward goes the way that forward went, and a pass that finds the unit unsharded takes it as it is.
            if (state := self._training_state.name) == "IDLE" or (state == "FORWARD" and self.is_sharded):
                self.gathers_experts = state == "IDLE" or not self._reshard_after_forward
            if state == "IDLE" and self.fsdp_params is self._without_experts:
                self._to_sharded()
            if self.is_sharded:
                self.fsdp_params = self._with_experts if self.gathers_experts else self._without_experts
        super().unshard(*args, **kwargs)  # type: ignore[misc]

    def _to_sharded(self: Any) -> None:
        super()._to_sharded()  # type: ignore[misc]
        if self._all_gather_result is None:
            self.fsdp_params = self._with_experts
