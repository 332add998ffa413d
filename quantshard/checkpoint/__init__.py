"""Reads any range of a safetensors checkpoint's tensors, and so one rank's shards."""

from quantshard.checkpoint.reader import Reader, Request
from quantshard.checkpoint.stored_tensor import (
    Extent,
    Stored,
    StoredTensor,
    bytes_of,
    dtype_name,
    fuse_experts,
    index_files,
    is_one_byte,
    stack_tensors,
    unstack,
)
