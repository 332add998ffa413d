"""The state of one `from_pretrained` call, and its steps from the first agreement to the sharded model."""

import functools
import time
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from quantshard import ledger
from quantshard.log import format_bytes, logger, warn_once
from quantshard.sharding import packed
from quantshard.sharding.checkpoint import StoredTensor, index_files, sample
from quantshard.sharding.deferred import materialize, share_in
from quantshard.sharding.rendezvous import Agreement
from quantshard.sharding.share import ShardGroup
from transformers_ext import _before_engine

_UNSHARDED_PATIENCE_SECONDS = 10.0


@dataclass(frozen=True)
class Sharder:
    """What an engine contributes to a load."""

    engine: str
    group: ShardGroup
    shards_scales: bool = False
    adopt: Callable[[list[torch.nn.Parameter]], None] | None = None
    """Turns deferred parameters into the engine's own, if that can be done this early."""


@dataclass
class Load:
    together: bool
    """Whether all ranks make this call at the same time."""
    ignore_mismatched_sizes: bool = False
    agreement: Agreement = field(default_factory=Agreement)
    cleanup: ExitStack = field(default_factory=ExitStack)
    started_at: float = field(default_factory=time.perf_counter)
    make_sharder: Callable[[], Sharder] | None = None
    """Set by an engine's patch. It may run collectives, so it is called only once all ranks are known to be here."""
    sharder: Sharder | None = None
    files: list[str] = field(default_factory=list)
    keys: dict[int, str] = field(default_factory=dict)
    """The checkpoint key of each unread tensor, by `id`."""
    slices: Any = None
    finished: bool = False

    def begin(self, quantizer: Any) -> None:
        if self.together:
            facts = {**dict.fromkeys(ledger.applied_ids, "applied"), "a sharded load": bool(self.make_sharder)}
            facts.update(quantizer.quantization_config.to_dict(), dtype=str(torch.get_default_dtype()))
            patience = 0 if self.make_sharder else _UNSHARDED_PATIENCE_SECONDS
            self.agreement.require_same("patches or settings", facts, patience)
        if self.make_sharder:
            with torch.device("cpu"):  # We are inside the model's meta-device context.
                self.sharder = self.make_sharder()
            if self.together and torch.distributed.get_rank() != 0:
                self._hide_progress_bars()

    @functools.cached_property
    def stored(self) -> dict[str, StoredTensor]:
        return index_files(path for path in self.files if path.endswith(".safetensors"))

    def check_checkpoint(self, state_dict: dict[str, Any], stored: dict[str, StoredTensor]) -> None:
        """Each rank keeps a part of what it reads, so different checkpoints would give a mixture."""
        if self.together:
            read = {key: value for key, value in state_dict.items() if torch.is_tensor(value) and not value.is_meta}
            facts = {key: _describe(value) for key, value in state_dict.items()}
            facts |= {f"{key}'s sample checksum": value for key, value in sample(stored or read).items()}
            self.agreement.require_same("checkpoints", facts)

    def keep_share(self, module: torch.nn.Module, name: str, parameter: Any) -> None:
        """Drop all but this rank's share of a parameter that was just loaded whole."""
        assert self.sharder is not None
        self.agreement.raise_if_failed()
        if parameter is None or parameter.is_meta:
            return
        if packed.is_packed(parameter) and hasattr(module, "in_features") and not self.ignore_mismatched_sizes:
            # transformers does not check the shape of a weight that it quantizes.
            found = tuple(getattr(packed.quant_state(parameter), "shape", parameter.shape))
            if found != (expected := (module.out_features, module.in_features)):
                raise ValueError(f"{name} has shape {found} in the checkpoint, but the model needs {expected}")
        if not share_in(parameter):
            packed.defer_whole(parameter, self.sharder.group, self.sharder.shards_scales)
        parameter._is_hf_initialized = True

    def finish(self, model: torch.nn.Module) -> None:
        sharder, self.sharder = self.sharder, None
        if sharder is not None and self.together:
            self._hand_over(model, sharder)
        elif sharder is not None:
            materialize([*model.parameters(), *_scales_of(model)], None)
        self.finished = True

    def _hand_over(self, model: torch.nn.Module, sharder: Sharder) -> None:
        parameters = {name: value for name, value in model.named_parameters() if not value.is_meta}
        self.agreement.require_same("parameters", {name: _describe(value) for name, value in parameters.items()})
        if any(packed.is_packed(value) and not share_in(value) for value in parameters.values()):
            warn_once("this transformers release loaded weights past our hooks, so each rank briefly held them whole.")
        for name, parameter in parameters.items():
            if not share_in(parameter):  # New heads, and weights that transformers looked at to tie them.
                packed.defer_rank0(parameter, sharder.group, sharder.shards_scales)
            packed.name_shares(parameter, name)
        row_scales = [parameter.SCB for parameter in parameters.values() if packed.is_8bit(parameter)]
        materialize(row_scales if sharder.shards_scales else _scales_of(model), "exchange scales")
        for module in model.modules():
            packed.keep_row_layout(module)
            packed.follow_weight(module)
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = buffer if buffer.is_meta else buffer.to(sharder.group.device)

        tensors = [*parameters.values(), *_scales_of(model)]
        held = sum(share.local.nbytes if (share := share_in(tensor)) else tensor.nbytes for tensor in tensors)
        total = sum(tensor.nbytes for tensor in tensors)
        if sharder.adopt:
            sharder.adopt(list(parameters.values()))
        _before_engine.guard(model)
        self.agreement.exchange("finish the load")
        if torch.distributed.get_rank() == 0:
            logger.info(
                "quantshard: loaded %s of %s for %s; this rank holds %s (1 of %d shares); %.2f s",
                format_bytes(total),
                type(model).__name__,
                sharder.engine,
                format_bytes(held),
                sharder.group.size,
                time.perf_counter() - self.started_at,
            )

    def _hide_progress_bars(self) -> None:
        # The public switch would also reset the user's choice for huggingface_hub's bars.
        from transformers.utils import logging

        self.cleanup.callback(setattr, logging, "_tqdm_active", logging.is_progress_bar_enabled())
        logging._tqdm_active = False


current_load: ContextVar[Load | None] = ContextVar("quantshard_load", default=None)


def sharded_load() -> Load | None:
    """The load in progress, if it keeps shares."""
    load = current_load.get()
    return load if load and load.sharder else None


def is_bitsandbytes(quantizer: Any) -> bool:
    return bool(quantizer.quantization_config.quant_method == "bitsandbytes")


def warn_not_sharded(quantizer: Any) -> None:
    method = quantizer.quantization_config.quant_method
    warn_once(
        f"{getattr(method, 'value', method)} weights are not sharded while loading, so every rank holds the whole "
        "model. Only bitsandbytes weights are."
    )


def _describe(tensor: Any) -> str:
    if hasattr(tensor, "get_shape"):
        return f"{tensor.get_dtype()} {tensor.get_shape()}"
    return f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else type(tensor).__name__


def _scales_of(model: torch.nn.Module) -> list[torch.Tensor]:
    weights = (parameter for parameter in model.parameters() if packed.is_packed(parameter))
    return [weight.SCB if packed.is_8bit(weight) else weight.quant_state.absmax for weight in weights]
