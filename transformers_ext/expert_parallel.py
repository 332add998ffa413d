"""Quantized experts stay on their ranks, and tokens are sent to them, unless gathering them moves fewer bytes."""

from typing import Any

from torch import nn

from quantshard.engines.experts import choice, rules, shards
from quantshard.engines.fsdp import fsdp1
from quantshard.engines.fsdp.expert_shards import Fsdp2Shards
from quantshard.engines.zero3 import engine as zero3, expert_shards
from quantshard.patching import Hook, Patch, Proceed, after, before, requirements

_ZERO3 = "zero3_partition_on_load"
_COORDINATOR = "deepspeed.runtime.zero.partitioned_param_coordinator"


def _start_zero3(self: Any) -> None:
    choice.choose_at_first_pass(self.module, expert_shards.Zero3Shards(self))


def _parameters_to_fetch(proceed: Proceed) -> object:
    return expert_shards.only_fetched(proceed())


def _partition(param_list: list[nn.Parameter], has_been_updated: bool) -> None:
    if has_been_updated:
        expert_shards.note_update(param_list)


def _load_checkpoint(self: Any) -> None:
    shards.forget_copies(self.module)


def _start_fsdp2(self: Any) -> None:
    """Runs once, as the root unit begins its first forward pass."""
    choice.choose_at_first_pass(self._modules[0], Fsdp2Shards(self))


def _start_fsdp1(module: nn.Module, auto_wrap_policy: object) -> None:
    if auto_wrap_policy and rules.expert_modules(module):
        choice.report_gathering(rules.FLATTENED)


PATCH = Patch(
    module=__name__,
    symptom="Every rank gathers every quantized expert twice a step: 1.2 TiB for DeepSeek-V3",
    links=("pytorch/pytorch#114299",),
    needs=("transformers>=5",),
    extends=("shard_quantized_checkpoints", "quantize_experts"),
    proposed_to="transformers",
    hooks=(
        after(f"{zero3.OFFLOAD}.__init__", _start_zero3, beside=_ZERO3),
        # A model that sends tokens needs these three for as long as it exists.
        Hook(f"{_COORDINATOR}:get_all_parameters", _parameters_to_fetch, beside=_ZERO3, saves=True),
        after(f"{zero3.PARTITIONING}:Init._partition", _partition, beside=_ZERO3, saves=True),
        after(f"{zero3.ENGINE}.load_module_state_dict", _load_checkpoint, beside=_ZERO3, saves=True),
        after(
            "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._init_shared_state",
            _start_fsdp2,
            requirements.FSDP2_TORCH,
        ),
        before(fsdp1.WRAPPER, _start_fsdp1),
    ),
)
