"""Answers for one set-up, and keeps what the next set-up of the same model can use again."""

import functools
from dataclasses import dataclass, replace

from quantshard.empty_model import empty_model
from quantshard.planning import PlanError, activations, estimate, footprint
from quantshard.planning.adapted_model import AdaptedModel
from quantshard.planning.estimate import GIB, Cluster
from quantshard.planning.footprint import Footprint, Quantization
from quantshard.planning.job import Job, Zero3
from quantshard.planning.step import CUDA_CONTEXT, Parts, Step


@dataclass(frozen=True)
class Setup:
    quantization: Quantization
    cluster: Cluster
    job: Job | None

    @property
    def group(self) -> int:
        """DeepSpeed needs the number of GPUs to be a multiple of it."""
        return max(1, self.job.zero3.zero_hpz_partition_size) if self.job else 1

    def on(self, gpus: int) -> "Setup":
        return replace(self, cluster=replace(self.cluster, gpus=gpus))


class Planner:
    def __init__(self, name: str, trust_remote_code: bool, eetq: bool) -> None:
        self.name, self._trust = name, trust_remote_code
        self._measure = functools.cache(
            functools.partial(footprint.measure, name, trust_remote_code=trust_remote_code, eetq=eetq)
        )
        self._adapted = functools.cache(self._adapt)
        self._usages = functools.cache(activations.trace)
        self._step = functools.cache(self._prepare)

    def footprint(self, setup: Setup) -> Footprint:
        model = self._measure(setup.quantization)
        if setup.cluster.engine != "zero3" and model.quantization.bits == 8 and not model.format_name:
            raise PlanError("FSDP cannot shard 8-bit weights; use --bits 4 or --engine zero3")
        return model

    def load(self, setup: Setup, way: str) -> estimate.Estimate | str:
        """`way` is stock or patched. A string says why it fails."""
        return getattr(estimate, way)(self.footprint(setup), setup.cluster.engine, setup.cluster.gpus)

    def step(self, setup: Setup, way: str = "patched") -> tuple[str, Parts]:
        model, (engine, gpus) = self.footprint(setup), (setup.cluster.engine, setup.cluster.gpus)
        if gpus % setup.group:
            raise PlanError(f"DeepSpeed needs --gpus to be a multiple of zero_hpz_partition_size, {setup.group}")
        step = self._step(setup.quantization, setup.job, engine)
        if way == "patched":
            return step.peak(model.patched_bytes / gpus, gpus)
        load = self.load(setup, way)
        assert isinstance(load, estimate.Estimate)
        # Stock ZeRO-3 never frees a 4-bit weight that it has gathered.
        kept = model.packed if engine == "zero3" and model.quantization.bits == 4 and not model.format_name else 0
        when, parts = step.peak(load.held, gpus)
        return when, replace(parts, gathered_layers=max(parts.gathered_layers, kept))

    def peak(self, setup: Setup, way: str = "patched") -> float:
        """Of the load, and of the step if there is a job."""
        if isinstance(load := self.load(setup, way), str):
            return float("inf")
        if setup.job is None:
            return load.peak
        is_offloaded = way == "patched" and setup.cluster.engine == "zero3" and setup.job.zero3.offload_param
        return max(self.step(setup, way)[1].total, 0 if is_offloaded else load.peak + CUDA_CONTEXT)

    def fits(self, setup: Setup, way: str = "patched") -> bool:
        return self.peak(setup, way) <= setup.cluster.gpu_memory * GIB

    def fewest_gpus(self, setup: Setup, way: str = "patched") -> int | None:
        groups = estimate.fewest_gpus(lambda count: self.fits(setup.on(count * setup.group), way))
        return groups and groups * setup.group

    def _adapt(self, quantization: Quantization, job: Job) -> AdaptedModel:
        return AdaptedModel(empty_model(self.name, self._trust), self._measure(quantization), job)

    def _prepare(self, quantization: Quantization, job: Job, engine: str) -> Step:
        traced = replace(job, zero3=Zero3())
        model = self._adapted(quantization, replace(traced, seq_len=0, batch_size=0))
        if engine == "fsdp1" and model.adapts_parameters:
            raise PlanError(
                "FSDP1 cannot train adapters on experts; use another --engine, or --lora-targets attention"
            )
        return Step(model, job, engine, self._usages(model, traced))
