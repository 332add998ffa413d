"""The hooks for loading, training and saving weights that only quantshard can shard.

The upstream diffs handle bitsandbytes' linear layers and their own loader's shards. They know neither packed layers,
nor quantized experts, nor `ShardedParameter`. So the features that make those list these hooks among their own.
"""

from accelerate_ext import fsdp2_packed_weights, fsdp2_sync_new_weights
from deepspeed_ext import checkpoint_scales, keep_packed_bytes, nvme_packed_weights, zero3_gather_by_layer
from peft_ext import gather_for_adapter_init, merge_sharded_adapter, save_gathered_adapter
from torch_ext import fsdp1_packed_weights
from transformers_ext import fsdp_shard_on_load, read_own_share, save_gathered_model, zero3_partition_on_load

HOOKS = (
    # Loading: each rank reads and keeps its shard.
    *zero3_partition_on_load.PATCH.shared_hooks,
    *fsdp_shard_on_load.PATCH.shared_hooks,
    *read_own_share.PATCH.shared_hooks,
    *gather_for_adapter_init.PATCH.shared_hooks,
    # Training: the engines adopt the shards, and move packed weights as bytes.
    *keep_packed_bytes.PATCH.shared_hooks,
    *nvme_packed_weights.PATCH.shared_hooks,
    *zero3_gather_by_layer.PATCH.shared_hooks,
    *fsdp1_packed_weights.PATCH.shared_hooks,
    *fsdp2_packed_weights.PATCH.shared_hooks,
    *fsdp2_sync_new_weights.PATCH.shared_hooks,
    # Saving and merging: the shards are gathered, and what cannot be stored is refused.
    *save_gathered_model.PATCH.shared_hooks,
    *save_gathered_adapter.PATCH.shared_hooks,
    *checkpoint_scales.PATCH.shared_hooks,
    *merge_sharded_adapter.PATCH.shared_hooks,
)
