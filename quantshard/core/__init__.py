"""Shares, the sharded parameter and agreement among ranks. It knows no format, no engine and no library but torch."""

from quantshard.core.checkpoint import StoredTensor, bytes_of, fuse_experts, index_files, sample
from quantshard.core.devices import devices_in, own_device
from quantshard.core.engine import Engine
from quantshard.core.expert_list import use_expert_list
from quantshard.core.experts import (
    active_terms,
    fused_experts,
    has_inputs_first,
    is_packed_in,
    packed_stacks,
    stacks_of,
    use_packing,
    use_stacks,
)
from quantshard.core.format import (
    ALIGNMENT,
    Format,
    Opened,
    format_for,
    format_names,
    format_of,
    has_packed,
    is_packed,
    owner_of,
)
from quantshard.core.layer_format import (
    UNUSED_TENSORS,
    LayerFormat,
    NotCoveredError,
    Settings,
    Site,
    is_narrow,
    is_plain_linear,
    linear_sites,
    stack_names,
)
from quantshard.core.layers import PackedLayer, key_prefix, packed_layers, prepare_layers
from quantshard.core.lazy_stack import LowRank
from quantshard.core.linear import PackedLinear
from quantshard.core.packed_state import Packed, keys_as_held, packed_in, packed_weights
from quantshard.core.packing import FLOATS, Decode, Packing, Part, Parts, Stored
from quantshard.core.parameter import Sharded, hold, is_share, make_ordinary, make_whole, new_sharded, share_in
from quantshard.core.reader import Reader, Request
from quantshard.core.rendezvous import Agreement, current_agreement, is_alone, meet
from quantshard.core.scales import Scales, ScaleWords
from quantshard.core.sharded_models import any_sharded_model, note_sharded, team_of_model
from quantshard.core.share import ShardGroup, Share, as_bytes, as_words, assemble, copy_from_rank0
from quantshard.core.weights import (
    cut,
    cut_rank0s,
    lend,
    meet_before_engine,
    scale_tensors,
    scales_of,
    team_of,
    with_scales,
)
