"""Under FSDP2, an RNN such as p-tuning's LSTM computes with its current weights on a GPU.

FSDP2 makes each unsharded parameter once, as a view of the buffer that every all-gather fills. On its first forward
pass, an RNN calls `flatten_parameters`, which moves those parameters into a buffer of cuDNN's. Later all-gathers no
longer reach them: the shards are trained, but every forward pass uses the first step's weights.
"""

from torch import nn

from quantshard.engines.fsdp import fsdp2
from quantshard.patching import Patch, before, requirements


def _leave_in_place() -> None:
    """Replaces `flatten_parameters`. cuDNN then copies the weights on each call."""


def _turn_off_flattening(params: list[nn.Parameter], modules: list[nn.Module]) -> None:
    for owner, _, _ in fsdp2.own_slots(params, modules):
        if isinstance(owner, nn.RNNBase):
            owner.flatten_parameters = _leave_in_place


PATCH = Patch(
    module=__name__,
    symptom="Under FSDP2 on a GPU, an LSTM silently keeps computing with the first step's weights",
    needs=(requirements.FSDP2_TORCH,),
    landed=("torch.distributed.fsdp._fully_shard._fsdp_param_group:_skip_flatten_parameters",),
    hooks=(before(fsdp2.UNIT, _turn_off_flattening),),
)
