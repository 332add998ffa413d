"""Estimates the load and the step of one model, and caches what several set-ups of it have in common."""

import bisect
import copy
import functools
import re
from dataclasses import replace
from typing import Any

from quantshard.cli.inputs import checkpoint_files, empty_model, model_config
from quantshard.cli.inputs.model_folder import ModelFolder
from quantshard.cli.plan import DEFAULT_SEQ_LEN, activations, estimate, experts, footprint, sequence_parallel
from quantshard.cli.plan.adapted_model import AdaptedModel
from quantshard.cli.plan.footprint import Footprint
from quantshard.cli.plan.setup import DEFAULTS, GIB, Job, Quantization, Setup, Zero3Config
from quantshard.cli.plan.step import CUDA_CONTEXT, MemoryBreakdown, Step
from quantshard.errors import CommandError, UnsupportedSetupError, one_line
from quantshard.formats import MODELOPT_FILE, NotCoveredError
from quantshard.nn import reuse

_MOST_GPUS = 4096


class Planner:
    """Plans for the model `name`. In its methods, `way` is "stock" (without quantshard) or "patched"."""

    def __init__(self, name: str, revision: str | None, trust_remote_code: bool, eetq: bool) -> None:
        self.name, self._eetq = name, eetq
        fields = model_config.read_fields(folder := ModelFolder.open(name, revision, model_config.FILES))
        self._saved = model_config.quantization_config(folder, fields, way_out := "Use the 16-bit model.")
        self._config = model_config.load(folder, fields, trust_remote_code)
        self._text_config = getattr(self._config, "text_config", None) or self._config
        visible = [getattr(each, "quantization_config", None) for each in (self._config, self._text_config)]
        if self._saved and not (any(visible) or folder.has(MODELOPT_FILE)):
            raise CommandError(
                f"{name} is quantized, but its config says so where transformers does not look. {way_out}"
            )
        self._headers = {} if folder.is_on_hub else checkpoint_files.headers_in(folder)
        self.quantized = functools.cache(self._footprint)
        self._adapted = functools.cache(self.adapted_model)
        self._usages = functools.cache(activations.trace)
        self._step = functools.cache(self._make_step)

    @property
    def default_seq_len(self) -> int:
        """The default length, or the model's number of positions if that is less."""
        positions = getattr(self._text_config, "max_position_embeddings", None)
        return positions if isinstance(positions, int) and 0 < positions < DEFAULT_SEQ_LEN else DEFAULT_SEQ_LEN

    def footprint(self, setup: Setup) -> Footprint:
        """The quantized model's sizes. Refuses a format that the engine cannot shard."""
        model = self.quantized(setup.quantization)
        if setup.cluster.engine != "zero3" and not model.quant_format.takes_plain_weight:
            raise CommandError("FSDP cannot shard 8-bit weights; use --bits 4 or --engine zero3")
        return model

    def load(self, setup: Setup, way: str) -> estimate.LoadEstimate | str:
        """The load's memory, or the reason why a stock load fails."""
        model, engine, gpus = self.footprint(setup), setup.cluster.engine, setup.cluster.gpus
        if gpus % setup.hpz_size:
            raise CommandError(f"DeepSpeed needs --gpus to be a multiple of zero_hpz_partition_size, {setup.hpz_size}")
        if way == "stock":
            return estimate.stock(model, engine, gpus)
        return estimate.patched(model, engine, gpus, setup.job.zero3)

    def step(self, setup: Setup, way: str = "patched") -> tuple[str, MemoryBreakdown]:
        """When a step peaks, in words, and its memory then."""
        model, engine, load = self.footprint(setup), setup.cluster.engine, self.load(setup, way)
        assert isinstance(load, estimate.LoadEstimate)
        gpus, adapted = setup.cluster.gpus, self.model_for(setup.quantization, setup.job)
        self.check(setup)
        chosen = self.way_to_experts(setup) if way == "patched" else None
        sends_tokens = bool(chosen and chosen.sends_tokens)
        shard = load.shard + (experts.copied_bytes(adapted, model, gpus) if sends_tokens else 0)
        step = functools.partial(self._step, setup.quantization, setup.job, engine, sends_tokens)
        when, parts = step(reuses=False).peak(shard, gpus)
        if way == "patched":
            # Backward reuses dequantized weights only as far as the step then stays below this.
            limit = reuse.USABLE * (setup.cluster.gpu_memory * GIB - CUDA_CONTEXT) + CUDA_CONTEXT
            if setup.job.checkpointing and parts.total < limit:
                when, parts = step(reuses=True).peak(shard, gpus)
                parts = replace(parts, activations=parts.activations - max(0, parts.total - limit))
            return when, parts
        # Stock ZeRO-3 never frees a 4-bit weight that it has gathered.
        kept = model.packed if engine == "zero3" and model.quantization.bits == 4 and not model.format_name else 0
        return when, replace(parts, gathered_layers=max(parts.gathered_layers, kept))

    def takes_chunked_loss(self, setup: Setup) -> bool:
        """Whether TRL's loss can train this model and adapter. It would bypass an adapter on the head."""
        if not self.footprint(setup).is_causal_lm:
            return False
        try:
            return not hasattr(
                self.model_for(setup.quantization, setup.job).model.get_output_embeddings(), "base_layer"
            )
        except CommandError:  # Planning the step reports it.
            return False

    def check(self, setup: Setup) -> None:
        """Refuse a loss, offloading or sequence parallelism that does not go with the rest of the set-up."""
        job, model = setup.job, self.model_for(setup.quantization, setup.job).model
        if job.activation_offloading and not job.checkpointing:
            raise CommandError("--activation-offloading is planned only with gradient checkpointing")
        if job.loss == "chunked" and not self.takes_chunked_loss(setup):
            raise CommandError("--loss chunked needs a causal language model, with no adapter on its head")
        if job.sequence_parallel > 1 and not self.footprint(setup).is_causal_lm:
            raise CommandError("--sequence-parallel needs a causal language model")
        sequence_parallel.check(model, setup)

    def host_bytes(self, setup: Setup, way: str = "patched", has_step: bool = True) -> float:
        """The host memory that the job adds on one node: for the load, and for offloaded activations."""
        load, cluster = self.load(setup, way), setup.cluster
        assert isinstance(load, estimate.LoadEstimate)
        size = load.host
        if has_step and setup.job.activation_offloading:
            sends_tokens = bool((chosen := self.way_to_experts(setup)) and chosen.sends_tokens)
            size += self._step(
                setup.quantization, setup.job, cluster.engine, sends_tokens, reuses=False
            ).offloaded_bytes
        return size * min(cluster.gpus, cluster.gpus_per_node)

    def way_to_experts(self, setup: Setup) -> experts.Way | None:
        """How a step reaches the quantized experts. None if there is nothing to choose."""
        return experts.choose(self.model_for(setup.quantization, setup.job), setup)

    def received_bytes(self, setup: Setup) -> dict[str, float]:
        """The bytes that a rank receives in a step: of weights and gradients, of tokens, and for attention."""
        model = self.model_for(setup.quantization, setup.job)
        weights, tokens = experts.received_bytes(model, self.way_to_experts(setup), setup.cluster.gpus)
        sizes = {"weights": weights, "tokens": tokens}
        if setup.job.sequence_parallel > 1:
            sizes["attention"] = sequence_parallel.received_bytes(
                model.model, setup, len(model.layers), model.itemsize
            )
        return sizes

    def peak(self, setup: Setup, way: str = "patched") -> float:
        """The job's peak on one GPU in bytes, be it in the load or in a step."""
        if isinstance(load := self.load(setup, way), str):
            return float("inf")
        return max(self.step(setup, way)[1].total, load.peak + CUDA_CONTEXT)

    def fits(self, setup: Setup, way: str = "patched") -> bool:
        return self.peak(setup, way) <= setup.room

    def fewest_gpus(self, setup: Setup, way: str = "patched") -> int | None:
        """The fewest GPUs that fit, or None. It doubles first, since on very many padding can outgrow the saving."""

        def fits(groups: int) -> bool:
            return self.fits(replace(setup, cluster=replace(setup.cluster, gpus=groups * setup.group_size)), way)

        enough = next((2**power for power in range(_MOST_GPUS.bit_length()) if fits(2**power)), None)
        return enough and setup.group_size * bisect.bisect_left(range(enough), True, lo=enough // 2 + 1, key=fits)

    def _build(self) -> Any:
        """A new copy of the model on the meta device."""
        return empty_model.build(copy.deepcopy(self._config), self.name)

    def _footprint(self, quantization: Quantization) -> Footprint:
        try:
            return footprint.measure(self._build(), self._saved, self._headers, quantization, self._eetq)
        except NotCoveredError as error:
            raise CommandError(f"{self.name}: {error} cannot be sharded. Use the 16-bit model.") from error
        except UnsupportedSetupError as error:
            raise CommandError(f"{self.name}: {error}") from error
        except (ValueError, TypeError, LookupError, ArithmeticError, re.error) as error:
            raise CommandError(f"cannot quantize {self.name} as its config says: {one_line(error)}") from error

    def adapted_model(self, quantization: Quantization, job: Job) -> AdaptedModel:
        return AdaptedModel(self._build(), self.quantized(quantization), job)

    def model_for(self, quantization: Quantization, job: Job) -> AdaptedModel:
        """The model with the job's adapter, which jobs of any length, loss and engine share."""
        shared = {name: DEFAULTS[name] for name in ("loss", "activation_offloading", "sequence_parallel")}
        try:
            return self._adapted(quantization, replace(job, zero3=Zero3Config(), seq_len=0, batch_size=0, **shared))
        except ModuleNotFoundError as error:
            raise CommandError(f"planning a step needs {error.name}, which is not installed") from error
        except (AttributeError, NotImplementedError, RuntimeError) as error:  # As for a model that takes no text.
            raise CommandError(f"cannot follow a step of {self.name}: {one_line(error)}") from error

    def _make_step(self, quantization: Quantization, job: Job, engine: str, sends_tokens: bool, reuses: bool) -> Step:
        """The step under an engine. Its activations are shared with other engines, unless they split the texts."""
        model = self.model_for(quantization, job)
        if engine == "fsdp1" and any(type(each).__name__ == "ParamWrapper" for each in model.model.modules()):
            raise CommandError(
                "FSDP1 cannot train adapters on experts; use another --engine, or --lora-targets attention"
            )
        split_by = engine if job.sequence_parallel > 1 else None
        usages = self._usages(model, replace(job, zero3=Zero3Config()), sends_tokens, reuses, split_by)
        return Step(model.without_stacks() if sends_tokens else model, job, engine, usages)
