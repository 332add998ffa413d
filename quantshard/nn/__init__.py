"""Quantized weights inside a model: the record of them, the frozen matmul, and the layers that use it."""

from quantshard.nn.grouped_linear import packed_layer
from quantshard.nn.lazy_matrix import packed_behind
from quantshard.nn.linear import PackedLinear
from quantshard.nn.matmul import LowRankTerm
from quantshard.nn.state_dict import CHECKPOINT_KEYS, UNUSED_TENSORS, show_packed
from quantshard.nn.weights import QuantizedWeight, key_prefix, prepare_layers, quantized_weights
