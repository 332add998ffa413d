"""Shards of tensors, the sharded parameter, and barriers through the process group's store. It needs only torch."""

from quantshard.distributed.devices import devices_in, own_device
from quantshard.distributed.operators import written_by
from quantshard.distributed.parameter import (
    ShardedParameter,
    full_tensor,
    gather_in_place,
    is_shard,
    local_shard,
    materialize,
    new_sharded_parameter,
    set_full_data,
    set_shard,
    writable_tensor,
)
from quantshard.distributed.rendezvous import Rendezvous, barrier, current_rendezvous, is_single_process, wait_seconds
from quantshard.distributed.shard import (
    Placement,
    Shard,
    ShardGroup,
    all_gather,
    as_bytes,
    broadcast_from_rank0,
    reinterpret_as,
)
from quantshard.distributed.window import Window
