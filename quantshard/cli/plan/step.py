"""A training step's peak on one rank: the largest sum of its parts at any one moment."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from quantshard.cli.plan import engine_memory
from quantshard.cli.plan.activations import LOSS, Stage, Usage
from quantshard.cli.plan.adapted_model import AdaptedModel
from quantshard.cli.plan.engine_memory import Gathered
from quantshard.cli.plan.estimate import GIB
from quantshard.cli.plan.job import Job

CUDA_CONTEXT = 1.3 * GIB
"""With NCCL's memory and the kernels, none of which torch counts. docs/benchmarks.md has the method."""
_BLAS_WORKSPACES = 2 * 32 * 2**20


@dataclass(frozen=True)
class Parts:
    """In bytes."""

    share: float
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
    def __init__(self, model: AdaptedModel, job: Job, engine: str, usages: Sequence[Usage]) -> None:
        self.model, self.engine, self.usages = model, engine, usages
        self.job = replace(job, zero3=engine_memory.with_sizes(job.zero3, model.hidden_size))
        self._trained = [model.trained_in(layer) for layer in model.layers]

    @functools.cached_property
    def _gathered_on_any_number(self) -> Mapping[Stage, Gathered]:
        return (
            engine_memory.zero3(self.model, self.job.zero3)
            if self.engine == "zero3"
            else engine_memory.fsdp1(self.model)
        )

    def peak(self, share: float, gpus: int) -> tuple[str, Parts]:
        """When it is, and its parts. `share` is what a rank holds of the weights."""
        return max(self._moments(share, gpus), key=lambda moment: moment[1].total)

    def _moments(self, share: float, gpus: int) -> Iterator[tuple[str, Parts]]:
        zero3, is_zero3, elements = self.job.zero3, self.engine == "zero3", self.model.adapter_elements
        by_stage = engine_memory.fsdp2(self.model, gpus) if self.engine == "fsdp2" else self._gathered_on_any_number
        on_gpu = 0 if is_zero3 and zero3.offload_param else share
        # peft makes the adapter in float32, whole on every rank.
        yield "the start of the engine", Parts(on_gpu, adapter_and_optimizer=4 * elements)
        on_gpu += zero3.secondary_partition(share * gpus + elements * self.model.width)
        state, gradient, update = (each * elements / gpus for each in self._bytes_per_element())
        rest = Parts(on_gpu, engine_buffers=_BLAS_WORKSPACES, adapter_and_optimizer=state)
        yield "the optimizer's update", replace(rest, adapter_and_optimizer=state + gradient + update)
        done = 0
        for usage in self.usages:
            stage, gathered = usage.stage, by_stage[usage.stage]
            own = self._trained[stage.place] if stage.is_backward and isinstance(stage.place, int) else 0
            done += own
            buffers = _BLAS_WORKSPACES + self._unreduced(own, done)
            now = replace(
                rest, gathered_layers=gathered.held, adapter_and_optimizer=state + gradient * done / elements
            )
            yield (
                _name(stage),
                replace(now, engine_buffers=buffers + gathered.buffers_at_start, activations=usage.start),
            )
            busy = {"activations": usage.peak - usage.logits, "logits": usage.logits}
            yield _name(stage), replace(now, engine_buffers=buffers + gathered.buffers, **busy)

    def _bytes_per_element(self) -> tuple[int, int, int]:
        """Of a rank's part of the adapter with AdamW: what stays, the gradient, and the update's temporaries."""
        width, zero3 = self.model.width, self.job.zero3
        if self.engine != "zero3":
            width = 4 if self.job.lora_dtype == "float32" else width
            return 3 * width, width, width
        # ZeRO-3 keeps a buffer for the gradient, and updates a float32 copy.
        own = 0 if zero3.offload_param else width
        return (own, 0, 0) if zero3.offload_optimizer else (own + width + 12, 0, 8)

    def _unreduced(self, own: int, done: int) -> float:
        """Whole gradients: the layer's own, and those that wait for a collective or are in one."""
        waiting = {"zero3": min(done - own, self.job.zero3.reduce_bucket_size or 0), "fsdp2": own, "fsdp1": 0}
        return (own + waiting[self.engine]) * self.model.width


def _name(stage: Stage) -> str:
    if stage.place == LOSS:
        return "the loss"
    place = f"layer {stage.place}" if isinstance(stage.place, int) else f"the {stage.place}"
    return f"the {'backward' if stage.is_backward else 'forward'} pass of {place}"
