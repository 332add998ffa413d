"""Gathers what a save reads, under any engine, and has the right ranks write it."""

# isort: off
from quantshard.saving.adapter_state import AdapterState
from quantshard.saving.adapter_state import holds_shards
from quantshard.saving.adapter_state import is_peft_model
from quantshard.saving.adapter_state import unwrapped
from quantshard.saving.gathering import TORCH_STATE_DICT
from quantshard.saving.gathering import gather
from quantshard.saving.gathering import leaves_it_to_rank0
from quantshard.saving.gathering import together
from quantshard.saving.gathering import write_gathered
from quantshard.saving.gathering import rank_among_holders
from quantshard.saving.gathering import refuse_empty_tensors
from quantshard.saving.gathering import refuse_missing_scales
from quantshard.saving.gathering import refuse_quantized_experts
from quantshard.saving.stand_ins import plain_modules
