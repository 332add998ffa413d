"""Saves a sharded model or its adapter under any engine: all ranks gather the tensors, and the right ranks write.

full_state_dict   gather a model's full state dict, and check one that the caller gives
adapter_state     gather only the tensors that saving an adapter reads
adapter_keys      match a saved adapter's keys with the model's, to resume training
base_record       write what an adapter was trained on
upstream_keys     put the checkpoint's own tensors in place of packed parameters
staging           replace an earlier save only when the new one is complete
"""

from quantshard.saving.adapter_state import AdapterState, holds_shards, is_peft_model, plain_modules, unwrapped
from quantshard.saving.full_state_dict import (
    TORCH_STATE_DICT,
    gather,
    leaves_it_to_rank0,
    rank_among_holders,
    refuse_empty_tensors,
    refuse_missing_scales,
    refuse_quantized_experts,
    together,
    write_gathered,
)
