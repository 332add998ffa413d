"""The state of one `from_pretrained` call, and its steps from the first agreement to the sharded model."""

import functools
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from quantshard import core, fallback, ledger, log
from quantshard.loading import forward_guard
from quantshard.loading.progress import Progress
from quantshard.loading.same_values import require_same_values
from quantshard.loading.slices import Slices, Started

_UNSHARDED_PATIENCE_SECONDS = 10.0
_PIECES_AHEAD = 16


@dataclass
class Load:
    together: bool
    """Whether all ranks make this call at the same time."""
    ignore_mismatched_sizes: bool = False
    agreement: core.Agreement = field(default_factory=core.Agreement)
    cleanup: ExitStack = field(default_factory=ExitStack)
    started_at: float = field(default_factory=time.perf_counter)
    is_quantized: bool = False
    """Set as soon as it is known that the other ranks will come to an agreement."""
    not_covered: core.NotCoveredError | None = None
    """Why a `LayerFormat` leaves this load to transformers."""
    weights: core.Format | None = None
    quantizer: Any = None
    engine: core.Engine | None = None
    """The one that has accepted this load."""
    objection: str | None = None
    """Why none has, if that is known."""
    self_distributed: bool = False
    """Whether transformers itself spreads the model over the ranks."""
    is_tensor_parallel: bool = False
    cuts_scales: bool = False
    group: core.ShardGroup | None = None
    """Set for as long as the load keeps shares."""
    files: list[str] = field(default_factory=list)
    keys: dict[int, str] = field(default_factory=dict)
    """The checkpoint key of each unread tensor, by `id`."""
    slices: Slices | None = None
    progress: Progress = field(default_factory=Progress)
    finished: bool = False

    def begin(self, settings: Mapping[str, object]) -> None:
        if self.together:
            facts = {**dict.fromkeys(ledger.applied_ids, "applied"), "a sharded load": bool(self.engine), **settings}
            facts["dtype"] = str(torch.get_default_dtype())
            patience = 0 if self.engine else _UNSHARDED_PATIENCE_SECONDS
            self.agreement.require_same("patches or settings", facts, patience)
        if self.engine:
            with torch.device("cpu"):  # We are inside the model's meta-device context.
                self.group = self.engine.open_group()
            is_first = torch.distributed.get_rank(self.group.team) == 0
            self.cleanup.enter_context(self.progress.in_place_of_stock(shown=is_first))

    @functools.cached_property
    def stored(self) -> dict[str, core.StoredTensor]:
        return core.index_files(self.files, self.cleanup)

    def check_checkpoint(
        self, state_dict: Mapping[str, Any], stored: Mapping[str, core.StoredTensor], files: Sequence[str]
    ) -> None:
        """Each rank keeps a part of what it reads, so different checkpoints would give a mixture."""
        self.progress.expect(state_dict, stored)
        if self.together:
            read = {key: value for key, value in state_dict.items() if torch.is_tensor(value) and not value.is_meta}
            facts = {key: _describe(value) for key, value in state_dict.items()}
            facts |= {f"{key}'s sample checksum": value for key, value in core.sample(stored or read).items()}
            self.agreement.require_same("checkpoints", facts)
            require_same_values(self.agreement, files, stored or read)

    def keep_share(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        """Drop all but this rank's share of a parameter that was just loaded whole."""
        assert self.group is not None
        self.agreement.raise_if_failed()
        if parameter is None or parameter.is_meta:
            return
        weights = core.format_of(parameter)
        if weights and hasattr(module, "in_features") and not self.ignore_mismatched_sizes:
            expected = module.out_features, module.in_features
            if (found := tuple(weights.shape(parameter) or expected)) != expected:
                raise ValueError(f"{name} has shape {found} in the checkpoint, but the model needs {expected}")
        if not core.is_share(parameter):
            core.cut(parameter, self.group, self.cuts_scales, name)
        parameter._is_hf_initialized = True

    def take_slice(self, module: nn.Module, key: str, started: Started, sources: Iterable[str | None]) -> None:
        """Give a module the parameter that is being read for it."""
        assert self.slices is not None
        parameter, pieces = started
        self.slices.reader.pipeline.wait_for(pieces - _PIECES_AHEAD)  # Keeps the progress bar true.
        self.progress.count(sources)
        self.keep_share(module, key, parameter)
        setattr(module, key.rpartition(".")[2], parameter)

    def finish(self, model: nn.Module) -> None:
        group, self.group = self.group, None
        if group and self.engine:
            self._hand_over(model, self.engine, group)
        elif group:
            core.make_ordinary(core.with_scales(model.parameters()), None)
        self.finished = True

    def _hand_over(self, model: nn.Module, engine: core.Engine, group: core.ShardGroup) -> None:
        named = {name: value for name, value in model.named_parameters() if not value.is_meta}
        parameters = list(named.values())
        self.agreement.require_same("parameters", {name: _describe(value) for name, value in named.items()})
        if any(core.is_packed(parameter) and not core.is_share(parameter) for parameter in parameters):
            fallback.report("transformers loaded weights past our hooks. Use a release that quantshard has tested.")
        for name, parameter in named.items():  # Still whole are new heads, and what transformers has changed.
            core.cut_rank0s(parameter, group, self.cuts_scales, name)
        if not self.cuts_scales:
            core.make_ordinary(core.scale_tensors(parameters), "exchange scales")
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = buffer if buffer.is_meta else buffer.to(group.device)
        engine.announce(parameters, group)
        forward_guard.install(model)
        core.note_sharded(model, group.team)
        self.agreement.exchange("finish the load")
        self.progress.finish()
        if torch.distributed.get_rank(group.team) == 0:
            tensors, seconds = core.with_scales(parameters), time.perf_counter() - self.started_at
            total = log.format_bytes(sum(tensor.nbytes for tensor in tensors))
            held = log.format_bytes(sum(s.local.nbytes if (s := core.share_in(t)) else t.nbytes for t in tensors))
            line = "quantshard: loaded %s of %s for %s; this rank holds %s (1 of %d shares); %.2f s"
            log.logger.info(line, total, type(model).__name__, engine.name, held, group.size, seconds)


current_load: ContextVar[Load | None] = ContextVar("quantshard_load", default=None)


def sharded_load() -> Load | None:
    """The load in progress, if it keeps shares."""
    load = current_load.get()
    return load if load and load.group else None


def format_loaded_by(quantizer: Any) -> core.Format | None:
    """transformers' own quantizer for a `LayerFormat` makes layers that nothing here knows."""
    weights = core.format_for(vars(quantizer.quantization_config))
    return None if isinstance(weights, core.LayerFormat) and not hasattr(quantizer, "packs_layers") else weights


def _describe(tensor: Any) -> str:
    if hasattr(tensor, "get_shape"):
        return f"{tensor.get_dtype()} {tensor.get_shape()}"
    return f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else type(tensor).__name__
