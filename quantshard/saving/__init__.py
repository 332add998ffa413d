"""Gathers what a save reads, under any engine, and has the right ranks write it."""

# isort: off
from quantshard.saving.adapter_state import AdapterState, holds_shards, is_peft_model, unwrapped
from quantshard.saving.gathering import TORCH_STATE_DICT, gather, leaves_it_to_rank0, together, write_gathered
from quantshard.saving.gathering import rank_among_holders
from quantshard.saving.gathering import refuse_empty_tensors, refuse_missing_scales, refuse_quantized_experts
from quantshard.saving.stand_ins import plain_modules
