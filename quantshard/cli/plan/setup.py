"""What a plan is made for: the quantization, the hardware and the training job."""

import math
from dataclasses import dataclass, replace
from typing import Any

GIB = 2**30
USABLE = 0.9
"""The part of a GPU that a peak may take. torch's allocator needs the rest, as docs/benchmarks.md shows."""


@dataclass(frozen=True)
class Zero3Config:
    """The keys of DeepSpeed's `zero_optimization` that decide memory.

    Sizes are in elements, and None is Trainer's "auto". The defaults are those of transformers' guide.
    """

    reduce_bucket_size: int | None = None
    stage3_prefetch_bucket_size: int | None = None
    stage3_param_persistence_threshold: int | None = None
    stage3_max_live_parameters: int = 10**9
    stage3_max_reuse_distance: int = 10**9
    zero_hpz_partition_size: int = 1
    offload_param: bool = False
    offload_optimizer: bool = False

    def secondary_partition(self, size: float) -> float:
        """The bytes that hpZ keeps on each GPU beside its shard, for a model of `size` bytes."""
        return size / self.zero_hpz_partition_size if self.zero_hpz_partition_size > 1 else 0

    def without_auto(self, hidden_size: int) -> "Zero3Config":
        """A copy in which each "auto" has the value that Trainer gives it for a model of this hidden size."""
        auto: dict[str, Any] = {
            "reduce_bucket_size": hidden_size**2,
            "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
            "stage3_param_persistence_threshold": 10 * hidden_size,
        }
        return replace(self, **{name: size for name, size in auto.items() if getattr(self, name) is None})


@dataclass(frozen=True)
class Job:
    """The options of a training step. The field names are the plan's JSON keys."""

    seq_len: int
    batch_size: int
    lora_rank: int
    lora_targets: str
    lora_dropout: float
    lora_dtype: str
    checkpointing: bool
    gather_experts: bool
    loss: str
    """Either "chunked" for TRL's, or "full" for the model's own."""
    activation_offloading: bool
    sequence_parallel: int
    deepspeed: str | None
    """The file that `zero3` comes from."""
    zero3: Zero3Config

    @property
    def own_seq_len(self) -> int:
        """The part of each text that one rank takes."""
        return -(-self.seq_len // self.sequence_parallel)

    @property
    def tokens(self) -> int:
        """The tokens that one rank takes in a step."""
        return self.batch_size * self.own_seq_len


DEFAULTS: dict[str, Any] = {
    "batch_size": 1,
    "lora_rank": 16,
    "lora_targets": "all-linear",
    "lora_dropout": 0.0,
    "lora_dtype": "float32",
    "checkpointing": True,
    "gather_experts": False,
    "loss": "full",
    "activation_offloading": False,
    "sequence_parallel": 1,
    "deepspeed": None,
}
"""A job that any model allows. The command takes the loss and the adapter's dtype from TRL where it can."""


@dataclass(frozen=True)
class Quantization:
    """The options for quantizing a model. The field names are the plan's JSON keys."""

    bits: int
    double_quant: bool
    storage: str
    dtype: str
    quantize_experts: bool


@dataclass(frozen=True)
class Cluster:
    """The engine and the hardware. `gpu_memory` is in GiB. The field names are the plan's JSON keys."""

    engine: str
    gpus: int
    gpus_per_node: int
    gpu_memory: float


@dataclass(frozen=True)
class Setup:
    """Everything that a plan depends on, except the model."""

    quantization: Quantization
    cluster: Cluster
    job: Job

    @property
    def hpz_size(self) -> int:
        """The size of hpZ's groups, or 1. DeepSpeed needs the number of GPUs to be a multiple of it."""
        return max(1, self.job.zero3.zero_hpz_partition_size)

    @property
    def group_size(self) -> int:
        """The number of GPUs must be a multiple of this, for hpZ and for sequence parallelism."""
        return math.lcm(self.hpz_size, self.job.sequence_parallel)

    @property
    def room(self) -> float:
        """The bytes that a peak may take."""
        return USABLE * self.cluster.gpu_memory * GIB
