"""The state of one `from_pretrained` call, and its steps from the first barrier to the sharded model."""

import functools
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from quantshard import log
from quantshard.checkpoint import StoredTensor, index_files
from quantshard.distributed import Placement, Rendezvous, ShardGroup, is_shard, local_shard, materialize
from quantshard.engines.base import Engine
from quantshard.engines.sharding import (
    broadcast_and_shard,
    register_sharded_model,
    scale_tensors,
    shard_parameter,
    with_scales,
)
from quantshard.formats import Format, NotCoveredError, format_for, is_packed
from quantshard.loading import forward_guard
from quantshard.loading.progress import Progress
from quantshard.loading.same_values import require_same_values
from quantshard.loading.slices import Slices, Started
from quantshard.nn import quantized_weights
from quantshard.patching import fallback, patcher

_UNSHARDED_TIMEOUT_SECONDS = 10.0
_PIECES_AHEAD = 16


@dataclass
class Load:
    together: bool
    """Whether all ranks make this call at the same time."""
    ignore_mismatched_sizes: bool = False
    source: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `from_pretrained` that say where the checkpoint's files are."""
    rendezvous: Rendezvous = field(default_factory=Rendezvous)
    cleanup: ExitStack = field(default_factory=ExitStack)
    started_at: float = field(default_factory=time.perf_counter)
    is_quantized: bool = False
    """Set as soon as it is known that the other ranks will come to a barrier."""
    is_in_modelopt_file: bool = False
    """Whether only hf_quant_config.json says that the checkpoint is quantized. A 16-bit copy may still have that."""
    not_covered: NotCoveredError | None = None
    """Why the format leaves this load to transformers."""
    quant_format: Format | None = None
    quantizer: Any = None
    engine: Engine | None = None
    """The engine for which the model is being sharded."""
    unsupported_reason: str | None = None
    """Why no engine can take it, if that is known."""
    self_distributed: bool = False
    """Whether transformers itself spreads the model over the ranks."""
    is_tensor_parallel: bool = False
    shards_scales: bool = False
    group: ShardGroup | None = None
    """Set for as long as parameters are sharded as they arrive."""
    files: list[str] = field(default_factory=list)
    keys: dict[int, str] = field(default_factory=dict)
    """The checkpoint key of each unread tensor, by `id`."""
    slices: Slices | None = None
    """Set if each rank reads only its own slices of the files."""
    progress: Progress = field(default_factory=Progress)
    finished: bool = False
    _headers: dict[str, dict[str, StoredTensor]] = field(default_factory=dict)

    def begin(self, settings: Mapping[str, object]) -> None:
        """Check that all ranks have the same patches and settings, and get the engine's group."""
        if self.together:
            facts = {**dict.fromkeys(patcher.applied_ids, "applied"), "a sharded load": bool(self.engine), **settings}
            facts["dtype"] = str(torch.get_default_dtype())
            timeout = 0 if self.engine else _UNSHARDED_TIMEOUT_SECONDS
            self.rendezvous.require_same("patches or settings", facts, timeout)
        if self.engine:
            with torch.device("cpu"):  # We are inside the model's meta-device context.
                self.group = self.engine.open_group()
            is_first = torch.distributed.get_rank(self.group.load_group) == 0
            self.cleanup.enter_context(self.progress.in_place_of_stock(shown=is_first))

    @functools.cached_property
    def stored(self) -> dict[str, StoredTensor]:
        """The checkpoint's unread tensors, by key."""
        return {key: tensor for file in self.files for key, tensor in self.stored_in(file).items()}

    def stored_in(self, file: str) -> dict[str, StoredTensor]:
        """The unread tensors of one file, which is opened once and closed when the load ends."""
        if file not in self._headers:
            self._headers[file] = index_files([file], self.cleanup)
        return self._headers[file]

    def check_checkpoint(
        self, state_dict: Mapping[str, Any], stored: Mapping[str, StoredTensor], files: Sequence[str]
    ) -> None:
        """Check that all ranks have the same checkpoint. Each keeps a part, so different ones would give a mixture."""
        self.progress.expect(state_dict, stored)
        if self.together:
            read = {key: value for key, value in state_dict.items() if torch.is_tensor(value) and not value.is_meta}
            facts = {key: _describe(value) for key, value in state_dict.items()}
            self.rendezvous.require_same("checkpoints", facts)
            require_same_values(self.rendezvous, files, stored or read)

    def placement(self, module: nn.Module, name: str) -> Placement:
        """How to shard the parameter `name` of `module`."""
        assert self.group is not None
        return self.engine.placement(self.group, module, name) if self.engine else Placement(self.group)

    def keep_shard(self, module: nn.Module, key: str) -> None:
        """Check the parameter `key` that `module` has just been given, and drop all but this rank's shard of it."""
        self.rendezvous.raise_if_failed()
        parameter = module._parameters.get(name := key.rpartition(".")[2])
        if parameter is None or parameter.is_meta:
            return
        if is_packed(parameter) and hasattr(module, "in_features") and not self.ignore_mismatched_sizes:
            found = quantized_weights(module, recurse=False)[0].decoder.shape
            if found != (expected := (module.out_features, module.in_features)):
                raise ValueError(f"{key} has shape {found} in the checkpoint, but the model needs {expected}")
        if not is_shard(parameter):
            shard_parameter(parameter, self.placement(module, name), self.shards_scales, key)
        parameter._is_hf_initialized = True

    def take_slice(self, module: nn.Module, key: str, started: Started, sources: Iterable[str | None]) -> None:
        """Give a module the parameter that is being read for it."""
        assert self.slices is not None
        parameter, pieces = started
        self.slices.reader.pipeline.wait_for(pieces - _PIECES_AHEAD)  # Keeps the progress bar true.
        self.progress.count(sources)
        setattr(module, key.rpartition(".")[2], parameter)
        self.keep_shard(module, key)

    def finish(self, model: nn.Module) -> None:
        group, self.group = self.group, None
        if group and self.engine:
            self._finish_sharded(model, self.engine, group)
        elif group:
            materialize(with_scales(model.parameters()), None)
        self.finished = True

    def _finish_sharded(self, model: nn.Module, engine: Engine, group: ShardGroup) -> None:
        """Shard what is left, and make the model ready to wait for its engine."""
        named = {name: value for name, value in model.named_parameters() if not value.is_meta}
        parameters = list(named.values())
        self.rendezvous.require_same("parameters", {name: _describe(value) for name, value in named.items()})
        if any(is_packed(parameter) and not is_shard(parameter) for parameter in parameters):
            fallback.report("transformers loaded weights past our hooks. Use a release that quantshard has tested.")
        for name, parameter in named.items():  # New heads, and what transformers has changed, are still unsharded.
            path, _, own = name.rpartition(".")
            broadcast_and_shard(
                parameter, engine.placement(group, model.get_submodule(path), own), self.shards_scales, name
            )
        if not self.shards_scales:
            materialize(scale_tensors(parameters), "exchange scales")
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = buffer if buffer.is_meta else buffer.to(group.device)
        engine.announce(parameters, group)
        forward_guard.install(model)
        register_sharded_model(model, group.load_group)
        self.rendezvous.exchange("finish the load")
        self.progress.finish()
        if torch.distributed.get_rank(group.load_group) == 0:
            tensors, seconds = with_scales(parameters), time.perf_counter() - self.started_at
            total = log.format_bytes(sum(tensor.nbytes for tensor in tensors))
            held = log.format_bytes(sum(s.local.nbytes if (s := local_shard(t)) else t.nbytes for t in tensors))
            line = "quantshard: loaded %s of %s for %s; this rank holds %s (1 of %d shares); %.2f s"
            log.logger.info(line, total, type(model).__name__, engine.name, held, group.size, seconds)


current_load: ContextVar[Load | None] = ContextVar("quantshard_load", default=None)


def sharded_load() -> Load | None:
    """The load in progress, if it shards the model."""
    load = current_load.get()
    return load if load and load.group else None


def format_loaded_by(quantizer: Any) -> Format | None:
    """The format of the layers that `quantizer` makes. None for transformers' own AWQ or GPTQ layers, say."""
    quant_format = format_for(vars(quantizer.quantization_config))
    return (
        quant_format if quant_format and (quant_format.has_own_layers or hasattr(quantizer, "packs_layers")) else None
    )


def _describe(tensor: Any) -> str:
    """The dtype and shape of a tensor, or of an unread one."""
    if hasattr(tensor, "get_shape"):
        return f"{tensor.get_dtype()} {tensor.get_shape()}"
    return f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else type(tensor).__name__
