"""A training step's peak on one rank: the largest sum of its parts at any one moment."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from quantshard.cli.plan import engine_memory, offloading
from quantshard.cli.plan.activations import LOSS, Stage, Usage
from quantshard.cli.plan.adapted_model import AdaptedModel
from quantshard.cli.plan.engine_memory import Gathered
from quantshard.cli.plan.setup import GIB, Job

CUDA_CONTEXT = 1.3 * GIB
"""The CUDA context, NCCL's memory and the kernels, which torch does not count. See docs/benchmarks.md."""
_BLAS_WORKSPACES = 2 * 32 * 2**20


@dataclass(frozen=True)
class MemoryBreakdown:
    """The bytes on one GPU at one moment, by use. The field names are the plan's JSON keys."""

    share: float
    """This rank's shard of the weights."""
    gathered_layers: float = 0
    engine_buffers: float = 0
    adapter_and_optimizer: float = 0
    activations: float = 0
    logits: float = 0
    cuda_context: float = CUDA_CONTEXT

    @property
    def total(self) -> float:
        return sum(vars(self).values())


class Step:
    """One training step of a model under an engine, for any number of GPUs."""

    def __init__(self, model: AdaptedModel, job: Job, engine: str, usages: Sequence[Usage]) -> None:
        self.model, self.engine, self.usages = model, engine, usages
        self.job = replace(job, zero3=job.zero3.without_auto(model.hidden_size))
        self._trained = [_trained_numel(layer) for layer in model.layers]
        self._adapter_numel = _trained_numel(model.model)

    @functools.cached_property
    def _gathered_unless_fsdp2(self) -> Mapping[Stage, Gathered]:
        """What ZeRO-3 or FSDP1 has gathered, which does not depend on the number of GPUs."""
        return (
            engine_memory.zero3(self.model, self.job.zero3, self.job.loss)
            if self.engine == "zero3"
            else engine_memory.fsdp1(self.model)
        )

    @property
    def offloaded_bytes(self) -> float:
        """The pinned host memory that a rank takes for activations."""
        size = sum(usage.offloaded for usage in self.usages)
        if size and self.engine == "fsdp2" and self.job.loss == "chunked":  # TRL takes its copy for an activation.
            size += offloading.pinned(engine_memory.head_outside_fsdp2(self.model))
        return size

    def peak(self, shard: float, gpus: int) -> tuple[str, MemoryBreakdown]:
        """When the step peaks, in words, and its memory then. `shard` is the bytes of weights that a rank holds."""
        return max(self._moments(shard, gpus), key=lambda moment: moment[1].total)

    def _moments(self, shard: float, gpus: int) -> Iterator[tuple[str, MemoryBreakdown]]:
        """Each moment at which the step may peak, with its memory."""
        zero3, is_zero3, elements = self.job.zero3, self.engine == "zero3", self._adapter_numel
        is_fsdp2 = self.engine == "fsdp2"
        by_stage = engine_memory.fsdp2(self.model, gpus, self.job.loss) if is_fsdp2 else self._gathered_unless_fsdp2
        on_gpu = 0 if is_zero3 and zero3.offload_param else shard
        # peft makes the adapter in float32, unsharded on every rank.
        yield "the start of the engine", MemoryBreakdown(on_gpu, adapter_and_optimizer=4 * elements)
        on_gpu += zero3.secondary_partition(shard * gpus + elements * self.model.itemsize)
        state, gradient, update = (each * elements / gpus for each in self._bytes_per_element())
        rest = MemoryBreakdown(on_gpu, engine_buffers=_BLAS_WORKSPACES, adapter_and_optimizer=state)
        yield "the optimizer's update", replace(rest, adapter_and_optimizer=state + gradient + update)
        done = 0
        for usage in self.usages:
            stage, gathered = usage.stage, by_stage[usage.stage]
            own = self._trained[stage.place] if stage.is_backward and isinstance(stage.place, int) else 0
            done += own
            buffers = _BLAS_WORKSPACES + self._unreduced_gradients(own, done)
            now = replace(
                rest, gathered_layers=gathered.held, adapter_and_optimizer=state + gradient * done / elements
            )
            yield (
                _describe(stage),
                replace(now, engine_buffers=buffers + gathered.buffers_at_start, activations=usage.start),
            )
            yield (
                _describe(stage),
                replace(
                    now,
                    engine_buffers=buffers + gathered.buffers,
                    activations=usage.peak - usage.logits,
                    logits=usage.logits,
                ),
            )

    def _bytes_per_element(self) -> tuple[int, int, int]:
        """Bytes for each element of a rank's adapter shard: AdamW's state, gradient, and temporaries."""
        itemsize, zero3 = self.model.itemsize, self.job.zero3
        if self.engine != "zero3":
            itemsize = 4 if self.job.lora_dtype == "float32" else itemsize
            return 3 * itemsize, itemsize, itemsize
        # ZeRO-3 keeps a buffer for the gradient, and updates a float32 copy.
        own = 0 if zero3.offload_param else itemsize
        return (own, 0, 0) if zero3.offload_optimizer else (own + itemsize + 12, 0, 8)

    def _unreduced_gradients(self, own: int, done: int) -> float:
        """The bytes of full gradients: this layer's, and those that await or are in a reduce-scatter.

        `own` counts the trained elements of this layer, and `done` those of all layers that backward has reached.
        """
        waiting = {"zero3": min(done - own, self.job.zero3.reduce_bucket_size or 0), "fsdp2": own, "fsdp1": 0}
        return (own + waiting[self.engine]) * self.model.itemsize


def _trained_numel(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters() if each.requires_grad)


def _describe(stage: Stage) -> str:
    if stage.place == LOSS:
        return "the loss"
    place = f"layer {stage.place}" if isinstance(stage.place, int) else f"the {stage.place}"
    return f"the {'backward' if stage.is_backward else 'forward'} pass of {place}"
